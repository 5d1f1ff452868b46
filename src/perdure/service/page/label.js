// Label: the most useful item with the model's guess, and the guesses for those that follow.

import { call, oneAtATime, refresh, server } from "./api.js";
import { bar, button, counted, empty, fill, h, number, percent, recentGuesses } from "./dom.js";
import { nameSwitch, picker } from "./picker.js";
import { guessOf, isUnfamiliar, itemView } from "./pool.js";

/** What makes the shown items stale, if someone else changes it. */
const outline = ({ classes, pool }) => JSON.stringify([classes.map((one) => one.name), pool]);

export function labelScreen() {
  let items = [];
  let loadedAt = null;
  const choice = picker("Type to find or create a class", (labels) => give(labels));
  const names = nameSwitch();
  const stage = h("div.stage", { "aria-live": "polite" });
  const caption = h("h1");
  const last = h("p.last", { role: "status" });
  const key = (text, name) => [h("kbd", { "aria-hidden": "true" }, name), text];
  const back = button(key("Take back", "←"), takeBack);
  const skip = button(key("Skip", "→"), () => give(null));
  const accept = button(key("Accept", "↵"), choice.accept, "primary");
  const done = empty("Every item has been labelled or skipped", h("a", { href: "#classes" }, "Download the labels and the predictions"));
  const asking = h("div", caption, stage, choice.node);
  const figures = h("div.pair");
  const upNext = h("section.card.next");
  const node = h(
    "div.columns.label",
    h("div", h("section.card.work", asking, done, h("div.keys", back, skip, accept)), h("div.under", last, names.node)),
    h("aside", figures, upNext),
  );
  const run = oneAtATime(node);

  async function load(first) {
    const before = new Map(items.map((item) => [item.id, guessOf(item).join()]));
    [{ items }] = await Promise.all([call(first ? `pool/next?first=${first}` : "pool/next"), refresh()]);
    loadedAt = outline(server.state);
    const [item, ...later] = items;
    asking.hidden = skip.disabled = accept.disabled = !item;
    done.hidden = !!item;
    stage.dataset.item = item?.id ?? "";
    fill(stage, item && itemView(item));
    fill(
      caption,
      server.state.classes.length ? "Which class is this?" : "Name the first class",
      item && isUnfamiliar(item) && h("span.chip.unfamiliar", "Unfamiliar"),
    );
    choice.show(item ?? { ranking: [] });
    const row = (one) => {
      const guess = guessOf(one);
      const changed = before.has(one.id) && before.get(one.id) !== guess.join();
      const said = guess.length ? [h("b", guess.join(" | ")), percent(one.ranking[0].confidence)] : "No guess yet";
      return h(changed ? "li.changed" : "li", itemView(one), h("span.guess", said));
    };
    fill(upNext, h("h2", "Up next"), later.length ? h("ul", later.map(row)) : h("p.note", "Nothing else is waiting."));
    (item ? choice.input : back).focus({ preventScroll: true });
  }

  function give(labels) {
    if (!items.length) return;
    run(async () => {
      choice.clear();
      try {
        await call("pool/label", { items: [items[0].id], labels, teach_name: names.isOn() });
      } finally {
        await load(); // A refusal may mean that someone else has labelled this item.
      }
    });
  }

  function takeBack() {
    if (!server.state.pool.last) return;
    run(async () => load((await call("pool/take-back", {})).items[0]));
  }

  node.addEventListener("keydown", (event) => {
    if (choice.input.value || event.repeat || event.altKey || event.metaKey || event.ctrlKey) return;
    if (event.key === "ArrowRight") give(null);
    if (event.key === "ArrowLeft") takeBack();
  });

  function update({ pool, recent }) {
    if (loadedAt && loadedAt !== outline(server.state) && !choice.input.value) run(load);
    back.disabled = !pool.last;
    const what = pool.last && counted(pool.last.items, "item");
    fill(last, pool.last && (pool.last.labels ? [`Last: ${what} labelled `, h("b", pool.last.labels.join(" | "))] : `Last: ${what} skipped`));
    const progress = h(
      "section.card.progress",
      h("h2", "Labelled"),
      h("p.figure", number(pool.labelled), h("small", `of ${number(pool.size)}`, pool.skipped > 0 && `, ${number(pool.skipped)} skipped`)),
      bar(pool.labelled / pool.size),
    );
    fill(figures, progress, recentGuesses(recent));
  }

  return { node, update, start: () => run(load) };
}
