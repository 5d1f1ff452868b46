// Ways to enter one input. Each calls `onInput` with what the server takes, or null for nothing.

import { button, fill, h } from "./dom.js";

const PAD = 256;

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

/** A pad whose drawing is centred, scaled to full height and reduced to grey pixels. */
export function drawingEntry({ height, width, brightest }, onInput) {
  const pad = h("canvas", { width: PAD, height: PAD, role: "img", "aria-label": "Drawing pad" });
  const pen = pad.getContext("2d");
  Object.assign(pen, { lineWidth: PAD / 8.5, lineCap: "round", lineJoin: "round", strokeStyle: "#18211f" });
  let points = [];

  function stroke(event) {
    if (!event.buttons) return;
    const point = [event.offsetX, event.offsetY].map((at) => (at * PAD) / pad.clientWidth);
    pen.beginPath();
    pen.moveTo(...(event.type === "pointerdown" ? point : (points.at(-1) ?? point)));
    pen.lineTo(...point);
    pen.stroke();
    points.push(point);
  }

  function pixels() {
    const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
    const [[left, right], [top, bottom]] = [xs, ys].map((all) => [Math.min(...all), Math.max(...all)]);
    const side = Math.max(right - left, bottom - top) + pen.lineWidth;
    const small = h("canvas", { width, height }).getContext("2d");
    small.imageSmoothingQuality = "high";
    small.drawImage(pad, (left + right - side) / 2, (top + bottom - side) / 2, side, side, 0, 0, width, height);
    const opacities = small.getImageData(0, 0, width, height).data.filter((_, at) => at % 4 === 3);
    return [...opacities].map((opacity) => (brightest * opacity) / 255);
  }

  pad.addEventListener("pointerdown", (event) => {
    pad.setPointerCapture(event.pointerId);
    stroke(event);
  });
  pad.addEventListener("pointermove", stroke);
  pad.addEventListener("pointerup", () => points.length && onInput(pixels()));
  const clear = button("Clear", () => {
    pen.clearRect(0, 0, PAD, PAD);
    points = [];
    onInput(null);
  });
  return h("div.pad", pad, h("div.actions", h("span.note", "Draw in the square"), clear));
}
