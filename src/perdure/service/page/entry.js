// Ways to enter one input. Each calls `onInput` with what the server takes, or null for nothing.

import { button, fill, h } from "./dom.js";

const PAD = 256;
const FINE = 16;
const [DIGIT_WIDTH, DIGIT_INK] = [0.54, 0.3];
const ROUND = { lineCap: "round", lineJoin: "round" };
const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);

export function textEntry(onInput) {
  const area = h("textarea", {
    placeholder: "Type a text",
    "aria-label": "Text",
    dir: "auto",
    oninput: () => onInput(area.value.trim() || null),
  });
  return area;
}

export function pictureEntry(onInput) {
  const view = h("span", h("b", "Drop a picture here"), "or choose a file");
  const file = h("input", { type: "file", accept: "image/*", "aria-label": "Picture", onchange: () => take(file.files[0]) });

  function take(chosen) {
    if (!chosen) return;
    const reader = new FileReader();
    reader.onload = () => {
      fill(view, h("img", { src: reader.result, alt: chosen.name }));
      onInput(reader.result);
    };
    reader.readAsDataURL(chosen);
  }

  const dropping = {
    ondragover: (event) => event.preventDefault(),
    ondrop(event) {
      event.preventDefault();
      take(event.dataTransfer.files[0]);
    },
  };
  return h("label.drop", dropping, file, view);
}

export function recordEntry(columns, onInput) {
  const record = new Map(columns.map(({ name }) => [name, null]));
  const field = ({ name, kind }) => {
    const set = (value) => {
      record.set(name, value);
      onInput([...record.values()].some((one) => one !== null) ? Object.fromEntries(record) : null);
    };
    if (kind === "picture") return h("div.wide", h("span", name), pictureEntry(set));
    const isNumber = kind === "number";
    const oninput = ({ target }) => set(target.value === "" ? null : isNumber ? target.valueAsNumber : target.value);
    return h(kind === "text" ? "label.wide" : "label", h("span", name), h("input", { type: isNumber ? "number" : "text", step: isNumber && "any", oninput }));
  };
  return h("div.record", columns.map(field));
}

export function numbersEntry(onInput) {
  const area = textEntry((text) => onInput(text && text.split(/[\s,;]+/).filter(Boolean).map(Number)));
  area.placeholder = area.ariaLabel = "Paste one row of numbers";
  return area;
}

/** Strokes are redrawn as the embedded digits were scanned: at full height, narrow, and with a set share of ink. */
function scanned(strokes, { height, width, brightest }) {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const all = strokes.flat().map((point) => point[axis]);
    return [Math.min(...all), Math.max(...all)];
  });
  const paper = h("canvas", { width: width * FINE, height: height * FINE }).getContext("2d", { willReadFrequently: true });
  paper.scale(width * FINE, height * FINE);

  function inked(pen) {
    const down = (1 - pen) / Math.max(bottom - top, 1);
    const isThin = right - left <= 0.3 * (bottom - top); // Stretched, a 1 would become a slash.
    const across = isThin ? down : (DIGIT_WIDTH - pen) / (right - left);
    paper.clearRect(0, 0, 1, 1);
    Object.assign(paper, { lineWidth: pen, ...ROUND });
    for (const points of strokes) trace(paper, points.map(([x, y]) => [0.5 + (x - (left + right) / 2) * across, 0.5 + (y - (top + bottom) / 2) * down]));
    const cell = (at) => paper.getImageData((at % width) * FINE, Math.floor(at / width) * FINE, FINE, FINE).data;
    return Array.from({ length: width * height }, (_, at) => sum(cell(at)) / (255 * FINE * FINE)); // Black: only opacity counts.
  }

  let pen = 0.18;
  for (let round = 0; round < 3; round++) pen = Math.min((pen * DIGIT_INK * width * height) / sum(inked(pen)), 0.36);
  return inked(pen).map((share) => brightest * share);
}

function trace(context, points) {
  context.beginPath();
  context.moveTo(...points[0]);
  for (const [x, y] of points) context.lineTo(x + 1e-4, y); // A line of no length would leave no dot.
  context.stroke();
}

export function drawingEntry(pixels, onInput) {
  const pad = h("canvas", { width: PAD, height: PAD, role: "img", "aria-label": "Drawing pad" });
  const pen = Object.assign(pad.getContext("2d"), { lineWidth: PAD / 14, strokeStyle: "#18211f", ...ROUND });
  let strokes = [];

  function draw(event) {
    if (!pad.hasPointerCapture(event.pointerId)) return;
    strokes.at(-1).push([event.offsetX, event.offsetY].map((at) => (at * PAD) / pad.clientWidth));
    trace(pen, strokes.at(-1).slice(-2));
  }

  pad.addEventListener("pointerdown", (event) => {
    pad.setPointerCapture(event.pointerId);
    strokes.push([]);
    draw(event);
  });
  pad.addEventListener("pointermove", draw);
  pad.addEventListener("pointerup", () => strokes.length && onInput(scanned(strokes, pixels)));
  const clear = button("Clear", () => {
    pen.clearRect(0, 0, PAD, PAD);
    strokes = [];
    onInput(null);
  });
  return h("div.pad", pad, h("div.actions", h("span.note", "Draw one digit, from 0 to 9"), clear));
}
