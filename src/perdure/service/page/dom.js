// Building the page. Strings only ever become text nodes, so users' text stays text.

/** `h("p.note", {title: "..."}, "text", child)`. Children that are null or false are left out. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = ["svg", "path", "line", "text", "circle"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, ...parts);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

export const number = (n) => n.toLocaleString("en");
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const counted = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;

export function bar(share) {
  const filled = h("i");
  filled.style.width = percent(share, 1);
  return h("span.bar", { "aria-hidden": "true" }, filled);
}

export const button = (text, onclick, kind = "plain", attributes = {}) =>
  h(`button.${kind}`, { type: "button", onclick, ...attributes }, text);

export const empty = (title, ...more) => h("section.card.empty", h("h2", title), ...more);

export const heading = (title, text, ...actions) =>
  h("div.heading", h("div", h("h1", title), h("p", text)), h("div.actions", actions));

let fading;

export function toast(text, kind = "") {
  const node = fill(document.getElementById("toast"), text);
  node.className = `shown ${kind}`;
  clearTimeout(fading);
  fading = setTimeout(() => (node.className = kind), kind ? 9000 : 3000);
}

/** A modal question. It gives the value of `field` (true without one), or null if cancelled. */
export function ask(title, text, action, field) {
  const form = h(
    "form",
    { method: "dialog" },
    h("h2", title),
    h("p.note", text),
    field,
    h("div.actions", button("Cancel", () => dialog.close()), h("button.primary", { value: "yes" }, action)),
  );
  const dialog = h("dialog.card", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  field?.select?.();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? (field?.value ?? true) : null);
    }),
  );
}
