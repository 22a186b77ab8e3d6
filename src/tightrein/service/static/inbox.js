// What waits for a person, oldest first, and its count.
import { get, watch } from "./api.js";
import { decisions } from "./decisions.js";
import { h, put } from "./dom.js";
import { empty, heading, loading } from "./parts.js";
import { t } from "./words.js";

const MOST = 50;
let [tellCount, isOpen] = [() => {}, () => false];

async function fetchPendings(signal) {
  let [items, cursor] = [[], ""];
  while (cursor !== null && items.length < MOST) {
    const page = await get("pendings", { cursor, limit: MOST }, signal);
    [items, cursor] = [[...items, ...page.items], page.cursor];
  }
  tellCount(items.length ? `${items.length}${cursor ? "+" : ""}` : "");
  return items;
}

/** Goes on in a hidden tab, whose title shows the count. */
export function watchInbox(signal, onCount) {
  tellCount = onCount;
  watch(signal, 4, null, () => isOpen() || fetchPendings(signal), { unseen: true });
}

export function inboxPage({ signal }) {
  const [below, cards] = [h("div", loading()), decisions(() => refresh(), { inContext: true })];
  const clear = () => refresh(cards.closed().forEach(({ node }) => node.remove()));
  const clearing = h("button.quiet", { onclick: clear, disabled: true }, t("Clear decided"));
  isOpen = () => !signal.aborted && !document.hidden;
  const refresh = watch(signal, 2, below, async () => {
    const pendings = await fetchPendings(signal);
    if (pendings.length && !cards.node.firstChild) put(below);
    await cards.update(pendings);
    clearing.disabled = !cards.closed().length;
    const hint = t("Approvals and questions appear here as they come.");
    put(below, !pendings.length && empty(t("Nothing is waiting for you"), hint));
  });
  return [heading(t("Inbox"), clearing), cards.node, below];
}
