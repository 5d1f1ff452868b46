// Why an input has its answer: its words, regions or columns, and the examples that pushed it.

import { server } from "./api.js";
import { bar, h } from "./dom.js";
import { greyPicture, labelledRow } from "./pool.js";

const COLUMNS_SHOWN = 6;

/** Tints `node` by how far a part speaks for the answer, or against it. */
function tinted(node, { weight }, most) {
  node.classList.add(weight > 0 ? "for" : "against");
  node.style.setProperty("--share", Math.min(Math.abs(weight) / most, 1));
  return node;
}

function wordsView(text, reasons, most) {
  const letters = [...text]; // The server counts code points.
  const spans = reasons.flatMap((reason) => reason.spans.map((span) => [...span, reason])).sort(([a], [b]) => a - b);
  const piece = (start, stop) => letters.slice(start, stop).join("");
  const parts = spans.map(([start, stop, reason], at) => [piece(spans[at - 1]?.[1], start), tinted(h("mark", piece(start, stop)), reason, most)]);
  return h("p.words", { dir: "auto" }, parts, piece(spans.at(-1)[1]));
}

function regionsView(picture, reasons, most) {
  const region = (reason) => {
    const [left, top, right, bottom] = reason.box;
    const node = tinted(h("i"), reason, most);
    node.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
    return node;
  };
  return h("div.regions", picture, reasons.map(region));
}

function partsView(input, reasons) {
  const most = Math.max(...reasons.map(({ weight }) => Math.abs(weight)), 1e-12);
  const { pixels } = server.state;
  if (pixels) {
    const box = (at) => [0, 1].flatMap((end) => [((at % pixels.width) + end) / pixels.width, (Math.floor(at / pixels.width) + end) / pixels.height]);
    return regionsView(greyPicture(input), reasons.map((one) => ({ ...one, box: box(Number(one.name)) })), most);
  }
  const columns = reasons.filter((one) => !one.box && !one.spans.length).slice(0, COLUMNS_SHOWN);
  const row = (one) => tinted(h("li", h("span.name", one.name), bar(Math.abs(one.weight) / most)), one, most);
  const encoded = Map.groupBy(reasons.filter((one) => one.box || one.spans.length), (one) => one.column);
  const view = ([column, parts]) => {
    const value = typeof input === "string" ? input : input[column];
    return parts[0].box ? regionsView(h("img", { src: value, alt: "The picture" }), parts, most) : wordsView(value, parts, most);
  };
  return [[...encoded].map(view), columns.length > 0 && h("ul.options", columns.map(row))];
}

/** `last` is the screen's `wayBack`. */
export function whyView(input, { best, rival, because, reasons, examples }, last) {
  const legend = server.state.pixels || !because.length ? "" : `Most of all: ${because.join(", ")}. `;
  return [
    h("h2", "Why ", h("b", best), rival != null && [", and not ", h("b", rival)]),
    partsView(input, reasons),
    h("p.note", legend, "Green speaks for the answer, and red against it."),
    examples.length > 0 && [h("h2", "The examples that pushed it most"), h("ul.labelled", examples.map((item) => labelledRow(item, last)))],
  ];
}
