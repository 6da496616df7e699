// The only way that the console makes elements. A string child always becomes a text node.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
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

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

/** Shows `items` in `parent`. The node of a key that stays is left alone, with its focus and typed text. */
export function keyed(parent, items, keyOf, render) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  for (const node of [...parent.children]) if (!wanted.has(node.key)) node.remove();
  const kept = new Map([...parent.children].map((node) => [node.key, node]));
  let next = parent.firstChild;
  for (const [key, item] of wanted) {
    const node = kept.get(key) ?? Object.assign(render(item), { key });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
