// The frame: which screen is shown, the totals, and keeping up with the server.

import { refresh, server } from "./api.js";
import { classesScreen } from "./classes.js";
import { discoverScreen } from "./discover.js";
import { counted, fill, h, toast } from "./dom.js";
import { labelScreen } from "./label.js";
import { metricsScreen } from "./metrics.js";
import { withoutPool } from "./pool.js";
import { reviewScreen } from "./review.js";
import { tryScreen } from "./try.js";

// A screen is `{node, update?, start?}`. `update` follows every change, and `start` runs once.
const SCREENS = { label: labelScreen, discover: discoverScreen, review: reviewScreen, try: tryScreen, classes: classesScreen, metrics: metricsScreen };
const POLL_MS = 1500;
const POLL_WHILE_ENCODING_MS = 400;
let screen = null;
let shown = "";

function show() {
  const { state } = server;
  const wanted = location.hash.slice(1);
  const name = Object.hasOwn(SCREENS, wanted) ? wanted : state.pool && !state.read_only ? "label" : "try";
  const obstacle = ["label", "discover", "review"].includes(name) && withoutPool(state);
  const key = obstacle ? "" : `${name} ${state.kind}`;
  const isNew = !key || key !== shown;
  if (isNew) {
    screen = obstacle ? { node: obstacle } : SCREENS[name]();
    fill(document.querySelector("main"), screen.node);
  }
  shown = key;
  screen.update?.(state);
  if (isNew) screen.start?.();

  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  document.title = `${state.name} · Perdure`;
  fill(document.getElementById("model"), state.name);
  fill(
    document.getElementById("totals"),
    state.read_only && h("span.chip", "Read-only"),
    counted(state.classes.length, "class", "classes"),
    state.examples != null && ` · ${counted(state.examples, "example")}`,
  );
}

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, server.state?.pool?.ready === false ? POLL_WHILE_ENCODING_MS : POLL_MS);
  }
}

addEventListener("unhandledrejection", (event) => toast(event.reason.message, "error"));
addEventListener("hashchange", () => server.state && show());
addEventListener("keydown", ({ target, key, repeat, altKey, ctrlKey, metaKey }) => {
  // After a click on a button, a box or the background, typing still goes to the nearest field.
  if (altKey || ctrlKey || metaKey || target.closest("dialog, select, textarea, input:not([type=checkbox])")) return;
  const isForLabel = target === document.body && ["Enter", "ArrowLeft", "ArrowRight"].includes(key);
  if (isForLabel) document.querySelector(".work .picker input")?.dispatchEvent(new KeyboardEvent("keydown", { key, repeat, bubbles: true }));
  const field = "input[role=combobox], input[type=search], textarea";
  if (/^\S$/u.test(key)) (target.closest(".card")?.querySelector(field) ?? document.querySelector(field))?.focus();
});
server.addEventListener("change", show);
poll();
