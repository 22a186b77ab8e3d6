// Elements are built, never parsed, so that no text can become markup.

function fill(node, [first, ...rest]) {
  const hasOptions = first?.constructor === Object;
  for (const [name, value] of Object.entries(hasOptions ? first : {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return put(node, hasOptions ? rest : [first, rest]);
}

/** Replaces a node's children. Lists are flattened, and what is empty or false is left out. */
export function put(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** h("a.button", { href }, "text") */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  return fill(node, rest);
}

export const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);

const FOCUSABLE = "a, button, summary, [tabindex]";

/** Makes a node's children show `items`. One that is unchanged is left alone; the others keep focus and folds. */
export function sync(parent, items, keyOf, draw) {
  const keys = new Set(items.map(keyOf));
  for (const node of [...parent.children]) if (!keys.has(node.key)) node.remove();
  const known = new Map([...parent.children].map((node) => [node.key, node]));
  let next = parent.firstChild;
  for (const item of items) {
    const [key, drawn] = [keyOf(item), JSON.stringify(item)];
    let node = known.get(key);
    if (node && node === next) next = node.nextSibling;
    else if (node) parent.insertBefore(node, next);
    if (node?.drawn === drawn) continue;
    const fresh = Object.assign(draw(item), { key, drawn });
    if (node) swap(node, fresh);
    else parent.insertBefore(fresh, next);
  }
}

function swap(old, fresh) {
  const focused = [...old.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const open = new Set([...old.querySelectorAll("details[open]")].map((fold) => fold.dataset.key));
  for (const fold of fresh.querySelectorAll("details")) fold.open = open.has(fold.dataset.key);
  old.replaceWith(fresh);
  fresh.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

/** Draws one value in a node, and again only when it has changed. */
export const show = (parent, value, draw) => sync(parent, value ? [value] : [], () => "", draw);
