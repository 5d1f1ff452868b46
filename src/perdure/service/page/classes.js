// Classes: their counts, renaming, pooling and dropping, how well it goes, and the downloads.

import { call, download, refresh, server } from "./api.js";
import { ask, bar, button, counted, fill, h, heading, number, percent, toast } from "./dom.js";

const CLASSES_SHOWN = 200;

function accuracyChart(points) {
  const [width, height, left, top, bottom] = [320, 150, 38, 8, 128];
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const floor = Math.min(0.8, Math.floor(5 * Math.min(...points.map(([, share]) => share))) / 5);
  const x = (examples) => left + (width - left - 6) * (last > first ? (examples - first) / (last - first) : 1);
  const y = (share) => bottom - ((bottom - top) * (share - floor)) / (1 - floor);
  const line = `M${points.map(([examples, share]) => `${x(examples)},${y(share)}`).join("L")}`;
  const level = (share) => [
    h("line", { x1: left, x2: width, y1: y(share), y2: y(share) }),
    h("text", { x: left - 6, y: y(share) + 4, "text-anchor": "end" }, percent(share)),
  ];
  return h(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Held-out accuracy against examples taught" },
    [floor, (1 + floor) / 2, 1].flatMap(level),
    h("path.area", { d: `${line}V${bottom}H${x(first)}Z` }),
    h("path.curve", { d: line }),
    h("circle", { cx: x(last), cy: y(points.at(-1)[1]), r: 3.5 }),
    last > first && h("text", { x: left, y: height - 4 }, number(first)),
    h("text", { x: width, y: height - 4, "text-anchor": "end" }, counted(last, "example")),
  );
}

function heldOutView({ held_out }) {
  const points = held_out?.accuracy ?? [];
  const waiting = held_out
    ? (held_out.error ?? `It is measured on ${held_out.name} as the model learns.`)
    : ["To follow it as you teach, start the server with ", h("code", "--check DATA"), "."];
  return h(
    "section.card.held-out",
    h("h2", "Held-out accuracy"),
    points.length
      ? [h("p.figure", percent(points.at(-1)[1], 1), h("small", `on ${held_out.name}`)), accuracyChart(points)]
      : h("p.note", waiting),
  );
}

export function classesScreen() {
  let listed = "";
  const filter = h("input", { type: "search", placeholder: "Find a class", "aria-label": "Find a class", oninput: () => update(server.state) });
  const table = h("div");
  const figures = h("aside");
  const downloads = ["labels", "predictions"].map((name) => button(`Download ${name}`, () => download(`pool/${name}.csv`)));
  const node = h("div", heading("Classes", "What the model knows, and how well it is doing.", ...downloads), h("div.columns", h("section.card.classes", filter, table), figures));

  async function change(path, body, done) {
    await call(path, body);
    toast(done);
    await refresh();
    filter.focus();
  }

  async function rename(old) {
    const field = h("input", { value: old, required: true, maxlength: 1000, "aria-label": "New name" });
    const name = await ask(`Rename ${old}`, "Its examples and the labels given so far follow.", "Rename", field);
    if (name !== null) await change("classes/rename", { old, new: name }, `Renamed ${old} to ${name}.`);
  }

  async function pool(old) {
    const others = server.state.classes.filter(({ name }) => name !== old);
    const field = h("select", { "aria-label": "Class" }, others.map(({ name }) => h("option", { value: name }, name)));
    const name = await ask(`Pool ${old} into another class`, "The two become one, and cannot be told apart again.", "Pool", field);
    if (name !== null) await change("classes/rename", { old, new: name, pool: true }, `Pooled ${old} into ${name}.`);
  }

  async function drop(label) {
    const text = "It will not be predicted. Teaching it again brings it back, with its old examples.";
    if (await ask(`Drop ${label}?`, text, "Drop")) await change("classes/drop", { label }, `Dropped ${label}.`);
  }

  function tableOf({ classes, dropped, read_only }) {
    if (!classes.length) return h("div.empty", h("h2", "No class yet"), h("p", "The first label that you give makes one."));
    const most = classes.reduce((largest, one) => Math.max(largest, one.examples ?? 0), 1);
    const found = classes.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    const action = (text, work, name, disabled) => button(text, () => work(name), "quiet", { "aria-label": `${text} ${name}`, disabled });
    const row = ({ name, examples }) =>
      h(
        "li",
        h("span.name", { dir: "auto" }, name),
        examples != null && [bar(examples / most), h("span.share", number(examples))],
        !read_only && h("span.actions", action("Rename", rename, name), action("Pool", pool, name, classes.length < 2), action("Drop", drop, name, classes.length < 2)),
      );
    return [
      h("ul", found.slice(0, CLASSES_SHOWN).map(row)),
      found.length > CLASSES_SHOWN && h("p.note", `And ${number(found.length - CLASSES_SHOWN)} more. Type to find one.`),
      !found.length && h("p.note", "No class has that in its name."),
      dropped.length > 0 && h("p.note", `Dropped: ${dropped.join(", ")}`),
    ];
  }

  function update(state) {
    const [labels, predictions] = downloads;
    labels.hidden = predictions.hidden = !state.pool?.ready;
    labels.disabled = !state.pool?.labelled;
    predictions.disabled = filter.hidden = !state.classes.length;
    fill(figures, heldOutView(state));
    // Rebuilding the same list would take the focus from its buttons.
    const key = JSON.stringify([state.classes, state.dropped, filter.value]);
    if (key !== listed) fill(table, tableOf(state));
    listed = key;
  }

  return { node, update };
}
