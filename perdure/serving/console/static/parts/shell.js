// The frame around every page: the links, the tenant, and who is signed in.
import { items } from "../lib/api.js";
import { fill, focusOn, h } from "../lib/dom.js";
import { ago } from "../lib/format.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import { icon } from "./icons.js";
import { link, select } from "./widgets.js";

const THEME = "perdure.theme";
const MAX_COUNT = 99;

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function signOut() {
  session.forget();
  location.reload();
}

/** The tab is loaded anew, so that nothing of one tenant is left to act on in another. */
function switchTenant(tenant, page) {
  session.choose(tenant);
  history.replaceState(null, "", link(page));
  location.reload();
}

function refreshTimes() {
  for (const time of document.querySelectorAll("time[data-ago]")) {
    const words = ago(time.dateTime);
    if (time.textContent !== words) time.textContent = words;
  }
}

const tool = (symbol, label, onclick) =>
  h("button.quiet", { title: label, "aria-label": label, onclick }, icon(symbol));

export const brand = () =>
  h("div.brand", null, h("img", { src: "console/logo.svg", alt: "" }), h("span", null, "Perdure"));

const account = (me) =>
  h("div.account", null,
    h("div", null,
      h("b.clip", null, me.caller),
      h("small.muted.clip", null, `${me.tenant} · ${me.trust}`)),
    tool("theme", "Switch theme", switchTheme),
    session.token() && tool("leave", "Sign out", signOut));

/** Keeps the number of open requests in `node`. An error is left to the page, which meets it too. */
function countRequests(node) {
  const forever = { signal: new AbortController().signal, report() {} };
  const load = async () => (await items("requests.list", { limit: MAX_COUNT + 1 })).length;
  const show = (count) => fill(node, count > MAX_COUNT ? `${MAX_COUNT}+` : count || null);
  return watch(forever, load, show, 5000);
}

export function shell(me, tenants, pages) {
  const count = h("span.count");
  const main = h("main.stack", { tabindex: -1 });
  const links = [...pages]
    .filter(([, page]) => !page.under)
    .map(([name, { title }]) =>
      h("a", { href: link(name), "data-page": name }, icon(name), title, name === "inbox" && count));
  let current;

  function show(name, content) {
    // A filter is drawn anew with its page, and must keep the keyboard.
    const focused = document.activeElement;
    const label = name === current && main.contains(focused) && focused.ariaLabel;
    current = name;
    for (const a of links) a.ariaCurrent = a.dataset.page === name ? "page" : null;
    fill(main, content);
    const again = label && main.querySelector(`[aria-label="${CSS.escape(label)}"]`);
    focusOn(again || main.querySelector("[data-autofocus]") || main);
    scrollTo(0, 0);
  }

  const choices = tenants.map((name) => [name, name]);
  const side = h("aside.side", null,
    brand(),
    h("nav", { "aria-label": "Pages" }, links),
    h("div.foot", null,
      tenants.length > 1 && select("Tenant", choices, me.tenant, (name) => switchTenant(name, current)),
      account(me)));
  const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to content");
  setInterval(refreshTimes, 10_000);
  return { root: h("div.shell", null, skip, side, main), show, recount: countRequests(count) };
}
