// Try: enter one input, see the ranking and the novelty, and correct the model.

import { call, inTurn, refresh, revert, server, source, wayBack } from "./api.js";
import { bar, button, fill, h, heading, percent } from "./dom.js";
import { drawingEntry, numbersEntry, pictureEntry, recordEntry, textEntry } from "./entry.js";
import { picker } from "./picker.js";
import { isUnfamiliar } from "./pool.js";
import { whyView } from "./why.js";

const PAUSE_MS = 150;
const PAUSE_TO_EXPLAIN_MS = 400;

function entryFor({ kind, columns, pixels }, onInput) {
  if (pixels) return drawingEntry(pixels, onInput);
  if (kind === "records") return recordEntry(columns, onInput);
  if (kind === "numbers") return numbersEntry(onInput);
  return [kind !== "pictures" && textEntry(onInput), kind !== "text" && pictureEntry(onInput)];
}

function noveltyView(answer) {
  const verdict = isUnfamiliar(answer) ? "Unlike what it was taught" : "Like what it was taught";
  return h(
    isUnfamiliar(answer) ? "div.novelty.unfamiliar" : "div.novelty",
    h("span", h("b", "Novelty"), verdict),
    bar(answer.novelty),
    h("span.share", answer.novelty.toFixed(2)),
  );
}

export function tryScreen() {
  const { read_only, multi_label } = server.state;
  let input = null;
  let pause;
  const choice = picker("Type the right class, or pick one", teach);
  const verdict = h("div.verdict", { "aria-live": "polite" });
  const correction = h("div", choice.node);
  const entry = h("section.card.entry", entryFor(server.state, onInput));
  const text = read_only ? "See what the model makes of an input." : "See what the model makes of an input, and correct it on the spot.";
  const why = h("section.card.why", { hidden: true });
  const node = h("div");
  const explaining = inTurn(why);
  const last = wayBack(inTurn(node), () => refresh().then(predict));
  fill(node, heading("Try", text), h("div.halves", entry, h("section.card.answer", verdict, correction)), why, last.node);

  function onInput(value) {
    input = value;
    why.hidden = true;
    clearTimeout(pause);
    pause = setTimeout(predict, PAUSE_MS);
  }

  function say(text, canTeach = false) {
    fill(verdict, h("p.note", text));
    correction.hidden = !canTeach;
    why.hidden = true;
    choice.show({ ranking: [] });
  }

  async function predict() {
    const asked = input;
    if (asked === null) return say("The ranking and the novelty appear here.");
    if (!server.state.classes.length) return say("The model has no class yet. Name this one.", true);
    const { answers, notices, message } = await call("guess", { inputs: [asked] }).catch((error) => error);
    if (asked !== input) return;
    if (!answers) return say(message);
    const [answer] = answers;
    if (!answer.ranking.length) return say(`This input cannot be used. ${notices.join(" ")}`);
    const row = ({ label, confidence }) => h("li", h("span.name", label), bar(confidence), h("span.share", percent(confidence)));
    fill(
      verdict,
      h("p.figure", [answer.label ?? []].flat().join(" | ") || (multi_label ? "No label" : "Not sure")),
      answer.novelty != null && noveltyView(answer),
      read_only && h("ul.options", answer.ranking.map(row)),
    );
    correction.hidden = read_only;
    choice.show(answer);
    setTimeout(explaining, PAUSE_TO_EXPLAIN_MS, () => explain(asked));
  }

  /** It takes many predictions' time, so it waits for the typing to stop. */
  async function explain(asked) {
    if (asked !== input) return;
    const { explanations } = await call("explain", { inputs: [asked] }).catch((error) => error);
    if (asked === input && explanations?.[0].best) fill(why, whyView(asked, explanations[0], last)).hidden = false;
  }

  function teach(labels) {
    const lesson = { inputs: [input], labels: [multi_label ? labels : labels[0]] };
    choice.clear();
    // An input that had a label before must get that one back, which undoing would not do.
    const undo = (outcome) => (outcome.new ? call("undo", lesson) : revert(outcome));
    last.change(() => call("learn", { ...lesson, source: source() }), ["Taught as ", h("b", labels.join(" | "))], undo);
  }

  function start() {
    predict();
    entry.querySelector("textarea, input")?.focus();
  }

  return { node, start };
}
