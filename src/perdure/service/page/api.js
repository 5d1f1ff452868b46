// Talking to the server. A request that gets no answer, or must wait, is sent again, under the same key.

import { ask, button, fill, h, toast } from "./dom.js";

const RETRY_MS = 1000;
let asking = null;

/** What the server last said of the model and the pool. `change` is fired when that changes. */
export const server = Object.assign(new EventTarget(), { state: null });

async function askForToken() {
  const field = h("input", { type: "password", "aria-label": "Token", required: true, pattern: "[!-~]+" });
  const text = "It is the one that the server was started with.";
  sessionStorage.token = (await ask("This server needs a token", text, "Continue", field)) ?? "";
  asking = null;
}

async function send(path, body) {
  const request = { headers: {} };
  if (body) {
    request.method = "POST";
    request.body = JSON.stringify(body);
    request.headers["Content-Type"] = "application/json";
    // randomUUID exists only on https and localhost.
    request.headers["Idempotency-Key"] = crypto.getRandomValues(new Uint32Array(3)).join("-");
  }
  for (;;) {
    if (sessionStorage.token) request.headers.Authorization = `Bearer ${sessionStorage.token}`;
    const response = await fetch(path, request).catch(() => null);
    document.getElementById("gone").hidden = response !== null;
    if (response === null || response.status === 429) await new Promise((wake) => setTimeout(wake, RETRY_MS));
    else if (response.status === 401) await (asking ??= askForToken());
    else if (response.ok) return response;
    else {
      const said = await response.json().catch(() => ({}));
      throw Object.assign(new Error(said.detail ?? `The server answered ${response.status}.`), { status: response.status });
    }
  }
}

export async function call(path, body) {
  const answer = await (await send(path, body)).json();
  if (answer.notices?.length) toast(answer.notices.join(" "), "notice");
  return answer;
}

export const blobAddress = async (path) => URL.createObjectURL(await (await send(path)).blob());

export async function download(path) {
  const href = await blobAddress(path);
  h("a", { href, download: path.split("/").pop() }).click();
  URL.revokeObjectURL(href);
}

let asked = 0;
let heard = 0;

export async function refresh() {
  const turn = ++asked;
  const state = await call("overview");
  if (turn < heard) return; // A later answer overtook this one.
  heard = turn;
  const before = server.state;
  server.state = state;
  if (JSON.stringify(before) !== JSON.stringify(state)) server.dispatchEvent(new Event("change"));
}

/** Gives `run(work)`, which starts `work` once every earlier one has ended. `node` is busy until then. */
export function inTurn(node) {
  let last = Promise.resolve();
  return (work) => {
    const turn = last.then(work);
    const ended = (last = turn.catch(() => {}).then(() => ended === last && node?.setAttribute("aria-busy", false)));
    node?.setAttribute("aria-busy", true);
    return turn.then((result) => result); // Left unhandled, its error is shown.
  };
}

/** Takes back the change that had this outcome, exactly. If later ones stand in the way, `otherwise` does it. */
export async function revert({ version, repeated }, otherwise) {
  try {
    if (!repeated) await call("revert", { version });
  } catch (error) {
    if (error.status !== 409 || !otherwise) throw error;
    await otherwise();
  }
}

/** A line that names the screen's last change, and takes it back. `show` follows either. */
export function wayBack(run, show) {
  const node = h("div.way-back", { role: "status" });

  /** `undo` gets what `make` gave. */
  const change = (make, said, undo) =>
    run(async () => {
      const outcome = await make();
      const takeBack = button("Take back", () => {
        takeBack.disabled = true;
        run(async () => {
          await undo(outcome).finally(() => (takeBack.disabled = false));
          fill(node, h("p", "Taken back."));
          await show();
        });
      });
      fill(node, h("p", said), takeBack);
      await show();
    });

  return { node, change };
}

/** The name under which this browser's labels are recorded. */
export const source = () => localStorage.source?.trim() || "the page";
