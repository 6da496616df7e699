// The one way of deciding: a list of request cards in which nothing moves under the pointer.
//
// A new card goes at the end. One that is settled keeps its place and its size, until none is open
// or the person clears it away.
import { focusOn, h } from "../lib/dom.js";
import { Card } from "./request/card.js";

/**
 * Gives the list's `node`, and `show`, which takes the requests that are open now.
 * `changed` is called after a decision, and `viewed` is the run that needs no link.
 * With `ticked`, cards have checkboxes, which call it.
 */
export function requestList(options) {
  const node = h("div.stack", { hidden: true });
  const byId = new Map();
  const cards = () => [...byId.values()];

  function clearSettled() {
    const hadFocus = node.contains(document.activeElement);
    for (const card of cards().filter(({ isOpen }) => !isOpen)) {
      card.node.remove();
      byId.delete(card.request.id);
    }
    node.hidden = byId.size === 0;
    if (hadFocus && !node.contains(document.activeElement)) {
      focusOn(document.querySelector("[data-autofocus]") ?? document.querySelector("main"));
    }
  }

  function show(requests) {
    const open = new Map(requests.map((request) => [request.id, request]));
    for (const [id, card] of byId) card.update(open.get(id));
    for (const request of requests.filter(({ id }) => !byId.has(id))) {
      const card = new Card(request, options);
      byId.set(request.id, card);
      node.append(card.node);
    }
    if (open.size) node.hidden = false;
    else clearSettled();
  }

  return { node, show, cards, clearSettled };
}
