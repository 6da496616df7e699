import { h, keyed } from "../lib/dom.js";
import { requestCard } from "./request.js";

export function requestList({ changed, viewed }) {
  const node = h("div.stack", { hidden: true });
  function show(requests) {
    keyed(node, requests, (request) => request.id, (request) => requestCard(request, changed, { viewed }));
    node.hidden = !requests.length;
  }
  return { node, show };
}
