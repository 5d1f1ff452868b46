// Discover: groups of unfamiliar items, each of which can be named and taught at once.

import { call, oneAtATime, refresh } from "./api.js";
import { button, counted, empty, fill, h, heading, number, toast } from "./dom.js";
import { nameSwitch, picker } from "./picker.js";
import { itemView } from "./pool.js";

export function discoverScreen() {
  const names = nameSwitch();
  const groups = h("div.groups");
  const text = "Groups of items that are unlike what the model knows. Untick the strays, and name the rest.";
  const node = h("div", heading("Discover", text, button("Look again", () => run(load))), groups, h("div.under", names.node));
  const run = oneAtATime(node);

  async function load() {
    fill(groups, empty("Looking for groups…"));
    const found = (await call("pool/groups")).groups;
    fill(groups, found.length ? found.map(card) : empty("Nothing stands out", h("p", "No group of unfamiliar items is left in the pool.")));
    if (matchMedia("(hover: hover)").matches) groups.querySelector(".picker input")?.focus({ preventScroll: true });
  }

  function card({ size, items }, at) {
    const boxes = items.map((item) => h("input", { type: "checkbox", checked: true, value: item.id, onchange: recount }));
    const ticked = () => boxes.filter((box) => box.checked).map((box) => box.value);
    const choice = picker("Name this group", (labels) => run(() => teach(labels)));
    const submit = button("", choice.accept, "primary");
    const section = h(
      "section.card.group",
      h("h2", `Group ${at + 1}`, h("small", size > items.length ? `the ${items.length} most typical of ${number(size)}` : counted(size, "item"))),
      h("ul", items.map((item, place) => h("li", h("label", boxes[place], itemView(item))))),
      h("div.naming", choice.node, submit),
    );

    function recount() {
      fill(submit, `Teach ${ticked().length}`).disabled = !ticked().length;
    }

    async function teach(labels) {
      const chosen = ticked();
      if (!chosen.length) return toast("Tick at least one item.", "error");
      toast(`Teaching ${counted(chosen.length, "item")}…`);
      const { notices } = await call("pool/label", { items: chosen, labels, teach_name: names.isOn() });
      if (!notices.length) toast(`Taught ${counted(chosen.length, "item")} as ${labels.join(" | ")}.`);
      const neighbour = section.nextElementSibling ?? section.previousElementSibling;
      section.remove();
      neighbour?.querySelector(".picker input").focus();
      await refresh();
      if (!neighbour) await load();
    }

    recount();
    return section;
  }

  return { node, start: () => run(load) };
}
