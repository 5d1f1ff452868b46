// Discover: groups of unfamiliar items, each of which can be named and taught at once.

import { call, inTurn, refresh } from "./api.js";
import { button, counted, empty, fill, h, heading, number, toast } from "./dom.js";
import { picker } from "./picker.js";
import { itemView, label, reopen } from "./pool.js";

export function discoverScreen() {
  const groups = h("div.groups");
  const text = "Groups of items that are unlike what the model knows. Untick the strays, and name the rest.";
  const node = h("div", heading("Discover", text, button("Look again", () => run(load))), groups);
  const run = inTurn(node);

  async function load() {
    fill(groups, empty("Looking for groups…"));
    const found = await call("pool/groups");
    fill(groups, found.length ? found.map(card) : empty("Nothing stands out", h("p", "No group of unfamiliar items is left in the pool.")));
    if (matchMedia("(hover: hover)").matches) groups.querySelector(".picker input")?.focus({ preventScroll: true });
  }

  function card({ total: size, items }, at) {
    const boxes = items.map((item) => h("input", { type: "checkbox", checked: true, value: item.id, onchange: recount }));
    const ticked = () => boxes.filter((box) => box.checked).map((box) => box.value);
    const choice = picker("Name this group", teach);
    const submit = button("", choice.accept, "primary");
    const naming = h("div.naming", choice.node, submit);
    const outcome = h("div.under", { role: "status", hidden: true });
    const section = h(
      "section.card.group",
      h("h2", `Group ${at + 1}`, h("small", size > items.length ? `the ${items.length} most typical of ${number(size)}` : counted(size, "item"))),
      h("ul", items.map((item, place) => h("li", h("label", boxes[place], itemView(item))))),
      h("div", naming, outcome),
    );

    function recount() {
      fill(submit, `Teach ${ticked().length}`).disabled = !ticked().length;
    }

    function setTaught(isTaught) {
      section.classList.toggle("taught", isTaught);
      for (const box of boxes) box.disabled = isTaught;
      naming.hidden = isTaught;
      outcome.hidden = !isTaught;
      fill(outcome, "Teaching…");
    }

    function teach(labels) {
      const chosen = ticked();
      if (!chosen.length) return toast("Tick at least one item.", "error");
      setTaught(true);
      groups.querySelector(".group:not(.taught) .picker input")?.focus();
      const offerAgain = () => {
        setTaught(false);
        choice.input.focus();
      };
      const takeBack = button("Take back", () => run(() => reopen(chosen).then(offerAgain).then(refresh)));
      run(async () => {
        await label(chosen, labels).catch((error) => {
          offerAgain();
          throw error;
        });
        fill(outcome, h("p.last", `Taught ${counted(chosen.length, "item")} as `, h("b", labels.join(" | "))), takeBack);
        await refresh();
      });
    }

    recount();
    return section;
  }

  return { node, start: () => run(load) };
}
