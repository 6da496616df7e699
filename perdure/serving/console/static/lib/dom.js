// The only way that the console makes and replaces elements. A string child always becomes a text node.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return append(node, children);
}

function append(node, children) {
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child);
  }
  return node;
}

/** `h("a.button", {href}, "Open")` */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = build(document.createElement(tag), attributes, children);
  node.classList.add(...classes);
  return node;
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Has the browser save a blob as a file. */
export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

let lastId = 0;

/** An id by which a label or a hint can name its control. */
export const uniqueId = () => `id-${++lastId}`;

/** Gives the focus to an element that is no control, so that Tab goes on from there. */
export function focusOn(node) {
  if (!node.hasAttribute("tabindex") && node.tabIndex < 0) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/** What tells a control from its neighbours. Every row of a table may have a button of the same name. */
export function likeness(node) {
  const row = node.closest("tr, li, article");
  const name = node.ariaLabel ?? node.getAttribute("href") ?? node.textContent;
  return JSON.stringify([name, row?.key ?? row?.firstElementChild?.textContent]);
}

/** Runs `change`. If that removes the focused control, the one drawn in its place gets the focus. */
function keepingFocus(parent, change) {
  const focused = document.activeElement;
  if (focused === parent || !parent.contains(focused)) return change();
  const wanted = likeness(focused);
  change();
  if (document.activeElement === focused) return;
  const alike = [...parent.querySelectorAll(focused.localName)].filter((node) => likeness(node) === wanted);
  if (focused.isConnected) focusOn(focused);
  else focusOn(alike.length === 1 ? alike[0] : parent);
}

/** Replaces the children of `node`. */
export function fill(node, ...children) {
  keepingFocus(node, () => {
    node.replaceChildren();
    append(node, children);
  });
  return node;
}

/**
 * Shows `items` in `parent`. The node of a key that stays is kept, with its focus and typed text,
 * and is given to `update` with its item.
 */
export function keyed(parent, items, keyOf, render, update) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  keepingFocus(parent, () => {
    for (const node of [...parent.children]) {
      if (!wanted.has(node.key)) node.remove();
    }
    const kept = new Map([...parent.children].map((node) => [node.key, node]));
    let next = parent.firstChild;
    for (const [key, item] of wanted) {
      const node = kept.get(key) ?? Object.assign(render(item), { key });
      if (kept.has(key)) update?.(node, item);
      if (node === next) next = next.nextSibling;
      else parent.insertBefore(node, next);
    }
  });
}
