// Classes: their counts, renaming, pooling and dropping, how well it goes, and the downloads.

import { call, download, inTurn, refresh, revert, server, wayBack } from "./api.js";
import { lineChart } from "./chart.js";
import { ask, bar, button, counted, fill, h, heading, number, percent } from "./dom.js";

const CLASSES_SHOWN = 200;

function accuracyChart(measured) {
  // After labels were taken back, the curve goes on from there.
  const points = measured.reduce((kept, point) => [...kept.filter(([examples]) => examples < point[0]), point], []);
  const low = Math.min(0.8, Math.floor(5 * Math.min(...points.map(([, share]) => share))) / 5);
  return lineChart("Held-out accuracy against examples taught", points, { low, high: 1, sayX: (n) => counted(n, "example"), sayY: percent });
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
  const [accuracy, lacking] = [h("div"), h("section.card.classes.lacking")];
  const downloads = ["labels", "predictions"].map((name) => button(`Download ${name}`, () => download(`pool/${name}.csv`)));
  const node = h("div");
  const last = wayBack(inTurn(node), () => refresh().then(() => filter.focus({ preventScroll: true })));
  const columns = h("div.columns", h("section.card.classes", filter, table), h("aside", accuracy, lacking));
  fill(node, heading("Classes", "What the model knows, and how well it is doing.", ...downloads), columns, last.node);

  const change = (path, body, said) => last.change(() => call(path, body), said, revert);
  const renamed = (old, name) => change("classes/rename", { old, new: name }, `Renamed ${old} to ${name}.`);

  function classField(without) {
    const others = server.state.classes.filter(({ name }) => name !== without);
    return h("select", { "aria-label": "Class" }, others.map(({ name }) => h("option", { value: name }, name)));
  }

  async function rename(old) {
    const field = h("input", { value: old, required: true, maxlength: 1000, "aria-label": "New name" });
    const name = await ask(`Rename ${old}`, "Its examples and the labels given so far follow.", "Rename", field);
    if (name !== null) renamed(old, name);
  }

  async function pool(old) {
    const name = await ask(`Pool ${old} into another class`, "The two become one.", "Pool", classField(old));
    if (name !== null) change("classes/rename", { old, new: name, pool: true }, `Pooled ${old} into ${name}.`);
  }

  async function drop(label) {
    const text = "It will not be predicted. Teaching it again brings it back, with its old examples.";
    if (await ask(`Drop ${label}?`, text, "Drop")) change("classes/drop", { label }, `Dropped ${label}.`);
  }

  async function adopt(name) {
    const old = await ask(`Which class is ${name}?`, "It gets the name that the held-out data uses.", "Rename", classField());
    if (old !== null) renamed(old, name);
  }

  function lackingOf({ held_out, classes, read_only }) {
    const offer = (name) => button("Use this name", () => adopt(name), "quiet", { "aria-label": `Use the name ${name}` });
    const row = (name) => h("li", h("span.name", { dir: "auto" }, name), !read_only && classes.length > 0 && offer(name));
    return [
      h("h2", "Held-out classes that the model lacks"),
      h("p.note", "Their rows count as wrong. If you named one otherwise, give your class this name."),
      h("ul", held_out.missing.slice(0, CLASSES_SHOWN).map(row)),
    ];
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
    fill(accuracy, heldOutView(state));
    lacking.hidden = !state.held_out?.missing.length;
    // Rebuilding the same lists would take the focus from their buttons.
    const key = JSON.stringify([state.classes, state.dropped, state.held_out?.missing, filter.value]);
    if (key === listed) return;
    fill(table, tableOf(state));
    fill(lacking, !lacking.hidden && lackingOf(state));
    listed = key;
  }

  return { node, update };
}
