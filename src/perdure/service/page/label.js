// Label: the most useful item with the model's guess, and the guesses for those that follow.
// A key press shows the next item at once. Its label is saved behind it, in the order of the keys.

import { call, inTurn, refresh, server } from "./api.js";
import { bar, button, empty, fill, h, number, percent } from "./dom.js";
import { guessOf, picker } from "./picker.js";
import { isUnfamiliar, itemView, label, reopen } from "./pool.js";

const STEPS_KEPT = 1000;
const RECENT = 30;
const GUESS = Symbol("the model's guess");

/** What makes the shown items stale, if someone else changes it. */
const outline = ({ classes, pool }) => JSON.stringify([classes.map((one) => one.name), pool]);

/** A mark for each recent guess, and how many of them were right. */
function recentGuesses(steps) {
  const recent = steps.map((step) => step.wasGuessed).filter((was) => was != null).slice(-RECENT);
  const right = recent.filter(Boolean).length;
  return h(
    "section.card.recent",
    h("h2", "Recent guesses"),
    recent.length
      ? [
          h("p.figure", percent(right / recent.length), h("small", `${right} of the last ${recent.length} right`)),
          h("div.marks", { "aria-hidden": "true" }, recent.map((was) => h(was ? "i.right" : "i"))),
        ]
      : h("p.note", "Each label that you give is compared with the guess before it."),
  );
}

export function labelScreen() {
  // Only this tab's own steps can be taken back here, so ← never erases a colleague's label.
  const place = `steps ${location.pathname} ${server.state.name} ${server.state.pool.name}`;
  const steps = JSON.parse(sessionStorage[place] ?? "[]");
  const unsaved = new Set();
  let items = [];
  let loadedAt = null;
  const choice = picker("Type to find or create a class", give, () => give(GUESS));
  const stage = h("div.stage", { "aria-live": "polite" });
  const caption = h("h1");
  const last = h("p.last", { role: "status" });
  const key = (text, name) => [h("kbd", { "aria-hidden": "true" }, name), text];
  const back = button(key("Take back", "←"), takeBack);
  const skip = button(key("Skip", "→"), () => give(null));
  const accept = button(key("Accept", "↵"), choice.accept, "primary");
  const done = empty("Every item has been labelled or skipped", h("a", { href: "#classes" }, "Download the labels and the predictions"));
  done.tabIndex = -1;
  const asking = h("div", caption, stage, choice.node);
  const name = h("input", { value: localStorage.source, placeholder: "the page", maxlength: 100, oninput: () => (localStorage.source = name.value) });
  const figures = h("div.pair");
  const upNext = h("section.card.next");
  const node = h(
    "div.columns.label",
    h("div", h("section.card.work", asking, done, h("div.keys", back, skip, accept)), h("div.under", last, h("label.source", "Labelling as", name))),
    h("aside", figures, upNext),
  );
  const [onKey, onServer] = [inTurn(), inTurn(node)];

  async function load(first = items[0]?.id) {
    const before = new Map(items.map((item) => [item.id, guessOf(item).join()]));
    const [found] = await Promise.all([call(first ? `pool/next?first=${first}` : "pool/next"), refresh()]);
    loadedAt = outline(server.state);
    const open = found.items.filter(({ id }) => !unsaved.has(id));
    // Keys pressed meanwhile have moved on, and the item that they led to stays in front.
    const shown = unsaved.has(first) ? items.slice(0, 1) : [];
    items = [...new Map([...shown, ...open].map((item) => [item.id, item])).values()];
    draw(before);
  }

  function draw(guessesBefore = new Map()) {
    const [item, ...later] = items;
    if (!item && unsaved.size) return void fill(stage); // More may come with the server's answer.
    asking.hidden = skip.disabled = accept.disabled = !item;
    done.hidden = !!item;
    if (stage.dataset.item !== item?.id || !stage.firstChild) {
      fill(stage, item && itemView(item)).dataset.item = item?.id ?? "";
      if (document.activeElement !== name) (item ? choice.input : done).focus({ preventScroll: true });
    }
    fill(
      caption,
      server.state.classes.length ? "Which class is this?" : "Name the first class",
      item && isUnfamiliar(item) && h("span.chip.unfamiliar", "Unfamiliar"),
    );
    choice.show(item ?? { ranking: [] });
    const row = (one) => {
      const guess = guessOf(one);
      const changed = guessesBefore.has(one.id) && guessesBefore.get(one.id) !== guess.join();
      const said = guess.length ? [h("b", guess.join(" | ")), percent(one.ranking[0].confidence)] : "No guess yet";
      return h(changed ? "li.changed" : "li", itemView(one), h("span.guess", said));
    };
    fill(upNext, h("h2", "Up next"), later.length ? h("ul", later.map(row)) : h("p.note", "Nothing else is waiting."));
  }

  function give(given) {
    choice.show({ ranking: [] }); // Until the next item shows, Enter stands for that item's guess.
    choice.clear();
    onKey(async () => {
      if (!items.length || (given === GUESS && !items[0].ranking.length)) await onServer(() => {});
      const item = items[0];
      const guess = item ? guessOf(item) : [];
      if (!item || (given === GUESS && !guess.length)) return draw();
      const labels = given === GUESS ? guess : given;
      const wasGuessed = labels && guess.length ? `${guess.toSorted()}` === `${labels.toSorted()}` : null;
      unsaved.add(items.shift().id);
      draw();
      onServer(() => save({ id: item.id, labels, wasGuessed }));
    });
  }

  async function save(step) {
    let first = step.id; // An item whose label is refused comes up again.
    try {
      await label([step.id], step.labels);
      steps.push(step);
      first = undefined;
    } finally {
      unsaved.delete(step.id);
      await afterStep(first);
    }
  }

  function takeBack() {
    onKey(() =>
      onServer(async () => {
        if (!steps.length) return;
        await reopen([steps.at(-1).id]);
        choice.clear();
        await afterStep(steps.pop().id);
      }),
    );
  }

  async function afterStep(first) {
    sessionStorage[place] = JSON.stringify(steps.slice(-STEPS_KEPT));
    await load(first);
    update(server.state);
  }

  node.addEventListener("keydown", (event) => {
    if (event.target === name && event.key === "Enter") choice.input.focus();
    if (event.target === name || choice.input.value || event.repeat || event.altKey || event.metaKey || event.ctrlKey) return;
    if (event.key === "ArrowRight") give(null);
    if (event.key === "ArrowLeft") takeBack();
  });

  function update({ pool }) {
    const isStale = loadedAt && loadedAt !== outline(server.state);
    if (isStale && node.ariaBusy !== "true" && !choice.input.value) onServer(() => load());
    const step = steps.at(-1);
    back.disabled = !step;
    fill(last, step && (step.labels ? ["Last: labelled ", h("b", step.labels.join(" | "))] : "Last: skipped"));
    const progress = h(
      "section.card.progress",
      h("h2", "Labelled"),
      h("p.figure", number(pool.labelled), h("small", `of ${number(pool.size)}`, pool.skipped > 0 && `, ${number(pool.skipped)} skipped`)),
      bar(pool.labelled / pool.size),
    );
    fill(figures, progress, recentGuesses(steps));
  }

  // Leaving now would lose the labels that are still on their way.
  addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
  return { node, update, start: () => onServer(() => load()) };
}
