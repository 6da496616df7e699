import { items, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { watch } from "../lib/watch.js";
import { icon } from "./icons.js";
import { link } from "./widgets.js";

const THEME = "perdure.theme";
const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function signOut() {
  session.forget();
  location.reload();
}

const tool = (symbol, label, onclick) => h("button.quiet", { title: label, "aria-label": label, onclick }, icon(symbol));
export const brand = () => h("div.brand", null, h("img", { src: "console/logo.svg", alt: "" }), "Perdure");

export function shell(me, pages) {
  const count = h("span.count");
  const main = h("main.stack", { tabindex: -1 });
  const links = [...pages].filter(([, page]) => !page.under).map(([name, { title }]) =>
    h("a", { href: link(name), "data-page": name }, icon(name), title, name === "inbox" && count));
  const forever = { signal: new AbortController().signal, report() {} };
  const recount = watch(forever, () => items("requests.list", { limit: 100 }), ({ length }) =>
    fill(count, length > 99 ? "99+" : length || null), 5000);

  function show(current, content) {
    for (const a of links) a.ariaCurrent = a.dataset.page === current ? "page" : null;
    // A filter is drawn anew with its page, and must keep the keyboard.
    const label = main.contains(document.activeElement) && document.activeElement.ariaLabel;
    fill(main, content);
    const again = label && [...main.querySelectorAll("[aria-label]")].find((node) => node.ariaLabel === label);
    (again || main).focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  const side = h("aside.side", null, brand(), h("nav", { "aria-label": "Pages" }, links),
    h("div.account", null,
      h("div", null, h("b.clip", null, me.caller), h("small.muted.clip", null, `${me.tenant} · ${me.trust}`)),
      tool("theme", "Switch theme", switchTheme), session.token() && tool("leave", "Sign out", signOut)));
  const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to content");
  return { root: h("div.shell", null, skip, side, main), show, recount };
}
