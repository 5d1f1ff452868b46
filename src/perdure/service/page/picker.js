// A field that finds or creates a class. With nothing typed, it offers the model's ranking.

import { server } from "./api.js";
import { bar, fill, h, percent } from "./dom.js";

const SHOWN = 5;
const loosely = (name) => name.toLowerCase().replace(/[\s_-]+/g, " ").trim();
let made = 0;

/** The labels that an answer stands for: one, or for a multi-label model any number. */
export const guessOf = (answer) =>
  Array.isArray(answer.label) ? answer.label : answer.ranking.slice(0, 1).map((one) => one.label);

/** The classes that the model has, and those of the held-out data that it lacks. */
const offered = ({ classes, held_out }) => [...classes.map((one) => one.name), ...(held_out?.missing ?? [])];

/** What was typed comes first, in a class's spelling if it has one. Then come the classes with every typed word. */
function matches(typed, confidences) {
  const wanted = loosely(typed);
  const words = wanted.split(" ");
  const closeness = (name) => (name === typed) + (loosely(name) === wanted) + loosely(name).startsWith(wanted);
  const found = offered(server.state)
    .filter((name) => words.every((word) => loosely(name).includes(word)))
    .sort((a, b) => closeness(b) - closeness(a) || (confidences.get(b) ?? 0) - (confidences.get(a) ?? 0));
  if (found[0] !== typed) found.splice(found.length && loosely(found[0]) === wanted ? 1 : 0, 0, typed);
  return found;
}

function chipOf(name) {
  if (server.state.classes.some((one) => one.name === name)) return null;
  return server.state.held_out?.missing.includes(name) ? "Held-out class" : "New class";
}

/** `onPick(labels)` gets one label, or for a multi-label model all that were joined by |. */
export function picker(placeholder, onPick, onNothing) {
  const id = `classes-${made++}`;
  let answer = { ranking: [] };
  let options = [];
  let active = 0;
  const list = h("ul.options", { id, role: "listbox", "aria-label": "Classes" });
  const input = h("input", {
    placeholder,
    role: "combobox",
    "aria-label": placeholder,
    "aria-controls": id,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    maxlength: 1000,
    oninput: offer,
    onkeydown(event) {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing) return;
      if (step && options.length) active = (Math.max(active + step, -1) + options.length) % options.length;
      else if (event.key === "Enter") event.repeat || accept();
      else if (event.key === "Escape") clear();
      else return;
      event.preventDefault();
      draw();
    },
  });

  function offer() {
    const parts = server.state.multi_label ? input.value.split("|") : [input.value];
    const typed = parts.pop().trim();
    const earlier = parts.map((part) => part.trim()).filter(Boolean);
    const confidences = new Map(answer.ranking.map((one) => [one.label, one.confidence]));
    const found = typed ? matches(typed, confidences) : [...confidences.keys()];
    options = found
      .filter((name) => !earlier.includes(name))
      .slice(0, SHOWN)
      .map((name) => ({ labels: [...earlier, name], confidence: confidences.get(name), chip: chipOf(name) }));
    if (!typed && earlier.length) options = [{ labels: earlier }, ...options.slice(0, SHOWN - 1)];
    if (!input.value && guessOf(answer).length > 1) options = [{ labels: guessOf(answer) }, ...options.slice(0, SHOWN - 1)];
    const untaught = typed ? [] : (server.state.held_out?.missing ?? []).slice(0, SHOWN - options.length);
    options.push(...untaught.map((name) => ({ labels: [...earlier, name], chip: chipOf(name) })));
    active = input.value || answer.ranking.length ? 0 : -1; // Enter alone takes a guess, and nothing else.
    draw();
  }

  function draw() {
    const row = ({ labels, confidence, chip }, at) =>
      h(
        "li",
        {
          id: `${id}-${at}`,
          role: "option",
          "aria-selected": String(at === active),
          onmousedown: (event) => event.preventDefault(), // The field keeps the focus.
          onclick: () => onPick(labels),
        },
        h("span.name", chip && h("span.chip.new", chip), labels.join(" | ")),
        confidence != null && [bar(confidence), h("span.share", percent(confidence))],
        h("kbd", { "aria-hidden": "true" }, "↵"),
      );
    fill(list, options.map(row));
    input.ariaExpanded = String(options.length > 0);
    input.setAttribute("aria-activedescendant", options[active] ? `${id}-${active}` : "");
  }

  function accept() {
    input.focus({ preventScroll: true });
    if (options[active]) onPick(options[active].labels);
    else onNothing?.();
  }

  function clear() {
    input.value = "";
    offer();
  }

  /** A newer answer leaves alone an option that was picked with the arrow keys. */
  function show(next) {
    answer = next;
    if (active <= 0) offer();
  }

  return { node: h("div.picker", input, list), input, accept, clear, show };
}
