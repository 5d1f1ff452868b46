// How an item of the pool looks, and what is shown while there is no pool to use.

import { blobAddress, call, revert, server, source } from "./api.js";
import { bar, button, empty, fill, h, percent } from "./dom.js";
import { picker } from "./picker.js";

const PICTURES_KEPT = 300;
const UNFAMILIAR = 0.5;
const pictures = new Map();

export const isUnfamiliar = (answer) => answer.novelty >= UNFAMILIAR;

/** Teach items, in place of any label that they have. Null skips them. */
export const label = (items, labels) => call("pool/label", { items, labels, source: source() });

/** Remove the items' labels or skips. */
export const reopen = (items) => call("pool/reopen", { items });

export function withoutPool({ pool, read_only }) {
  if (read_only) {
    return empty("This server is read-only", h("p", "It answers, but it cannot be taught."), h("a", { href: "#try" }, "Try the model"));
  }
  if (!pool) {
    return empty(
      "There is no pool to label",
      h("p", "Start the server with a file of texts or rows, or a folder of pictures:"),
      h("code", "perdure serve MODEL --pool DATA"),
      h("a", { href: "#try" }, "Or teach it one example at a time"),
    );
  }
  if (pool.error) return empty(`${pool.name} could not be read`, h("p", { role: "alert" }, pool.error));
  if (pool.ready) return null;
  const done = { role: "progressbar", "aria-label": "Encoded", "aria-valuenow": Math.round(100 * pool.encoded) };
  return empty(
    `Encoding ${pool.name}`,
    h("div.encoding", done, bar(pool.encoded), percent(pool.encoded)),
    h("p", "Labelling starts when every item has been read."),
  );
}

function picture(item) {
  if (!pictures.has(item.id)) pictures.set(item.id, blobAddress(`pool/items/${item.id}/picture`));
  if (pictures.size > PICTURES_KEPT) {
    const [[oldest, address]] = pictures;
    pictures.delete(oldest);
    address.then(URL.revokeObjectURL);
  }
  const image = h("img", { alt: item.picture, title: item.picture });
  pictures.get(item.id).then((address) => (image.src = address));
  return image;
}

export function greyPicture(pixels) {
  const { height, width, brightest } = server.state.pixels;
  const canvas = h("canvas", { width, height, role: "img", "aria-label": "A picture from the pool" });
  const ink = pixels.flatMap((value) => [24, 33, 31, (255 * value) / brightest]);
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(ink), width), 0, 0);
  return canvas;
}

export function itemView(item) {
  const cells = item.cells.map(([name, value]) => h("div", h("dt", name), h("dd", value || "–")));
  return h(
    "div.item",
    item.picture != null && picture(item),
    item.pixels != null && greyPicture(item.pixels),
    item.text != null && h("p", { dir: "auto" }, item.text),
    cells.length > 0 && h("dl", cells),
  );
}

/** An item with its label, which can be changed or removed on the spot. `last` is a `wayBack`. */
export function labelledRow(item, last) {
  const { id, labels, time } = item;
  const was = labels === null ? "Skipped" : labels.join(" | ") || "No label";
  const restore = () => call("pool/label", { items: [id], labels, source: item.source ?? source() });
  const undo = (outcome) => (labels === null ? reopen([id]).then(restore) : revert(outcome, restore));
  const when = time && h("time", { datetime: time }, new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
  const editing = h("div.naming", { hidden: true });

  function edit() {
    const choice = picker("Type the right class", (given) => {
      fill(editing).hidden = true;
      last.change(() => label([id], given), [`Changed ${was} to `, h("b", given.join(" | "))], undo);
    });
    const cancel = button("Cancel", () => (fill(editing).hidden = true));
    fill(editing, choice.node, cancel).hidden = false;
    choice.show(item);
    choice.input.focus();
    choice.input.scrollIntoView({ block: "nearest" });
  }

  const remove = () => last.change(() => reopen([id]), ["Removed ", h("b", was)], undo);
  return h(
    "li",
    { "data-item": id },
    itemView(item.picture && item.text == null ? { ...item, text: item.picture } : item),
    h("div.given", h(labels === null ? "span.note" : "b", { dir: "auto" }, was), h("small", item.source, item.source && when && " · ", when)),
    !server.state.read_only && h("span.actions", button("Change", edit, "quiet"), button("Remove", remove, "quiet")),
    editing,
  );
}
