// A field that finds or creates a class. With nothing typed, it offers the model's ranking.

import { server } from "./api.js";
import { bar, fill, h, percent } from "./dom.js";
import { guessOf } from "./pool.js";

const SHOWN = 5;
const loosely = (name) => name.toLowerCase().replace(/[\s_-]+/g, " ").trim();
let made = 0;

/** Classes with every typed word: the exact name first, then by start, then the likeliest. */
function matches(typed, confidences) {
  const wanted = loosely(typed);
  const words = wanted.split(" ");
  const closeness = (name) => (name === typed) + (loosely(name) === wanted) + loosely(name).startsWith(wanted);
  return server.state.classes
    .map((one) => one.name)
    .filter((name) => words.every((word) => loosely(name).includes(word)))
    .sort((a, b) => closeness(b) - closeness(a) || (confidences.get(b) ?? 0) - (confidences.get(a) ?? 0));
}

/** `onPick(labels)` gets one label, or for a multi-label model all that were joined by |. */
export function picker(placeholder, onPick) {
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
      if (step && options.length) active = (active + step + options.length) % options.length;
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
    const isNew = typed !== "" && !found.includes(typed);
    options = found
      .filter((name) => !earlier.includes(name))
      .slice(0, SHOWN - isNew)
      .map((name) => ({ labels: [...earlier, name], confidence: confidences.get(name) }));
    if (isNew) options.push({ labels: [...earlier, typed], isNew });
    if (!input.value && guessOf(answer).length > 1) options = [{ labels: guessOf(answer) }, ...options.slice(0, -1)];
    active = 0;
    draw();
  }

  function draw() {
    const row = ({ labels, confidence, isNew }, at) =>
      h(
        "li",
        {
          id: `${id}-${at}`,
          role: "option",
          "aria-selected": String(at === active),
          onmousedown: (event) => event.preventDefault(), // The field keeps the focus.
          onclick: () => onPick(labels),
        },
        h("span.name", isNew && h("span.chip.new", "New class"), labels.join(" | ")),
        confidence != null && [bar(confidence), h("span.share", percent(confidence))],
        h("kbd", { "aria-hidden": "true" }, "↵"),
      );
    fill(list, options.map(row));
    input.ariaExpanded = String(options.length > 0);
    input.setAttribute("aria-activedescendant", options.length ? `${id}-${active}` : "");
  }

  function accept() {
    if (options.length) onPick(options[active].labels);
    else input.focus();
  }

  function clear() {
    input.value = "";
    offer();
  }

  function show(next) {
    answer = next;
    offer();
  }

  return { node: h("div.picker", input, list), input, accept, clear, show };
}

/** For text: whether the name of a new class is taught as one more example of it. */
export function nameSwitch() {
  const box = h("input", {
    type: "checkbox",
    checked: localStorage.teachNames !== "no",
    onchange: () => (localStorage.teachNames = box.checked ? "yes" : "no"),
  });
  const applies = server.state.kind === "text" && !server.state.multi_label;
  return {
    node: applies && h("label.switch", box, "Teach a new class its own name as a first example"),
    isOn: () => applies && box.checked,
  };
}
