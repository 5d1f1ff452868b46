// Review: the labels that the pool's items have, newest first. Each can be changed or removed.

import { call, inTurn, refresh, revert, server, wayBack } from "./api.js";
import { ask, button, counted, fill, h, heading, number } from "./dom.js";
import { labelledRow } from "./pool.js";

const PAGE = 50;
const PAUSE_MS = 150;

export function reviewScreen() {
  let [count, total, pause, loadedAt, listed] = [PAGE, 0, null, "", ""];
  const search = h("input", { type: "search", placeholder: "Find an item or a class", "aria-label": "Find a label", oninput: filterSoon });
  const source = h("select", { "aria-label": "Source", onchange: filterSoon });
  const day = h("input", { type: "date", "aria-label": "Day", onchange: filterSoon });
  const removeAll = button("", removeFound, "plain", { hidden: true });
  const list = h("div");
  const node = h("div");
  const run = inTurn(node);
  const last = wayBack(run, load);
  const text = "The labels of the pool's items, newest first, wherever they were taught.";
  fill(node, heading("Review", text, removeAll), h("section.card.review", h("div.filters", search, source, day), list), last.node);

  /** The day is the viewer's own, from midnight to midnight. */
  function filter() {
    const found = { search: search.value.trim() };
    if (source.value) found.source = source.value;
    if (day.value) {
      const midnight = new Date(`${day.value}T00:00`);
      found.since = midnight.toISOString();
      midnight.setDate(midnight.getDate() + 1);
      found.until = midnight.toISOString();
    }
    return found;
  }

  function filterSoon() {
    count = PAGE;
    removeAll.disabled = true; // Its count is that of the earlier filter.
    clearTimeout(pause);
    pause = setTimeout(() => run(load), PAUSE_MS);
  }

  async function load() {
    const wanted = filter();
    const [found] = await Promise.all([call(`pool/labels?${new URLSearchParams({ ...wanted, count })}`), refresh()]);
    loadedAt = JSON.stringify(server.state);
    total = found.total;
    const isFiltered = Object.values(wanted).some(Boolean);
    fill(removeAll, `Remove ${counted(total, "label")}`).hidden = !total || !isFiltered;
    removeAll.disabled = JSON.stringify(wanted) !== JSON.stringify(filter());
    if (listed === (listed = JSON.stringify([found, isFiltered]))) return;

    const chosen = source.value;
    const option = (name) => h("option", { value: name, selected: name === chosen }, name || "Any source");
    fill(source, [...new Set(["", ...found.sources, chosen])].map(option));
    const more = () => run(() => load((count += PAGE)));
    const hadFocus = list.contains(document.activeElement);
    fill(
      list,
      h("ul.labelled", found.items.map((item) => labelledRow(item, last))),
      !total && h("p.note", isFiltered ? "No label fits that." : "No item has a label yet."),
      total > found.items.length && h("div.under", `${number(found.items.length)} of ${number(total)}`, button("Show more", more)),
    );
    if (hadFocus) search.focus({ preventScroll: true });
  }

  async function removeFound() {
    const [wanted, labels] = [filter(), counted(total, "label")];
    if (!(await ask(`Remove ${labels}?`, "The model becomes the one that was never taught them. Other labels stay.", "Remove"))) return;
    last.change(() => call("pool/labels/remove", wanted), `Removed ${labels}.`, revert);
  }

  function update(state) {
    const isStale = loadedAt && loadedAt !== JSON.stringify(state);
    if (isStale && node.ariaBusy !== "true" && !list.querySelector(".picker")) run(load);
  }

  return { node, update, start: () => run(load) };
}
