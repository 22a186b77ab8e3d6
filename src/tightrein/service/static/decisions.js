// Cards on which a person decides. Once drawn, a card keeps its place, its height and what was typed in it.
import { get, post } from "./api.js";
import { h, put } from "./dom.js";
import { badge, exact, facts, plain, prose, readable, runLink } from "./parts.js";
import { moment, t } from "./words.js";

const keyOf = ({ scope, run, step, tries }) => JSON.stringify([scope, run, step, tries]);
const where = ({ run, scope }) => ({ id: run, scope });
const VERDICTS = { approve: "approved", reject: "rejected", resolve: "resolved", retry: "retried", answer: "answered" };

/** `update` appends the pendings that are new, and closes those that were decided elsewhere. */
export function decisions(onDecided, { inContext = false } = {}) {
  const [node, cards] = [h(".stack"), new Map()];
  async function update(pendings) {
    const keys = new Set(pendings.map(keyOf));
    for (const [key, card] of cards) if (!keys.has(key) && card.isOpen()) await card.check();
    const fresh = pendings.filter((pending) => !cards.has(keyOf(pending)));
    const drawn = fresh.map((pending) => (inContext ? context(pending).catch(() => null) : []));
    for (const [index, pending] of fresh.entries()) {
      const words = await drawn[index];
      if (!words) continue; // until the next update
      cards.set(keyOf(pending), decision(pending, words, onDecided));
      node.append(cards.get(keyOf(pending)).node);
    }
  }
  const closed = () => [...cards.values()].filter((card) => !card.isOpen() && card.node.isConnected);
  return { node, update, closed };
}

/** The customer's words, after their last few in the same conversation. */
async function context(pending) {
  const { id, scope, session, input } = await get("runs/_", where(pending));
  const turns = session ? (await get("runs", { session, scope, limit: 4 })).items : [];
  const earlier = turns.filter((turn) => turn.id !== id && turn.scope === scope).reverse();
  return [
    h("div", h("small", t("The customer wrote")),
      h(".quote", earlier.map((turn) => h(".facts", prose(turn.input))), readable(input))),
  ];
}

function decision(pending, words, onDecided) {
  const { kind, tool, note, step, tries } = pending;
  const said = h(".said-back", { role: "alert" });
  const form = h("form", { onsubmit: (event) => event.preventDefault() }, controls(pending, decide), said);

  function close(...outcome) {
    if (!form.parentNode) return;
    const style = { height: `${form.getBoundingClientRect().height}px` };
    const box = h(".outcome", { tabindex: -1, role: "status", style }, outcome);
    const hadFocus = form.contains(document.activeElement);
    form.replaceWith(box);
    if (hadFocus) box.focus({ preventScroll: true });
    onDecided();
  }

  // A run leaves the list while it acts on another decision, so only the run itself can tell.
  async function check() {
    const pruned = (error) => error.status === 404 && { pending: [], calls: [] };
    const run = await get("runs/_", where(pending)).catch(pruned);
    if (!run || form.ariaBusy || run.pending.some((each) => keyOf(each) === keyOf(pending))) return;
    const by = run.calls.find(({ key }) => key === step)?.decided_by;
    const typed = form.querySelector("input")?.value;
    const why = run.status === "cancelled" ? t("The run was cancelled") : t("Already decided");
    close(h("span", by ? t("Already decided by {0}", by) : why), typed && h("small", t("Not sent: {0}", typed)));
  }

  async function decide(action, value) {
    if (form.ariaBusy) return;
    [form.ariaBusy, said.textContent] = ["true", ""];
    try {
      await post("runs/_/decisions", where(pending), { step, tries, action, value });
      close(badge(VERDICTS[action]));
    } catch (error) {
      form.ariaBusy = null;
      if ([404, 409].includes(error.status)) await check();
      said.textContent = error.message;
    }
  }

  const title = kind === "question" ? exact(pending.arguments.question)
    : kind === "unknown" ? t("Did {0} go through?", tool) : t("Approve {0}?", tool);
  const node = h("article.card.pending",
    h("div", h("h2", title),
      facts(pending.agent, h("a", { href: runLink(where(pending)) }, prose(pending.run)),
        pending.scope && prose(pending.scope), moment(pending.since))),
    words,
    kind !== "question" && Object.keys(pending.arguments).length > 0 &&
      h(".arguments", h("small", kind === "unknown" ? t("It was called with") : t("It will run with exactly")),
        plain(pending.arguments)),
    kind === "unknown" &&
      h("p.note", t("Check in the other system first. If it did happen, running it again does it twice.")),
    note && h("small", prose(note)),
    form);
  return { node, check, isOpen: () => Boolean(form.parentNode) };
}

function controls({ kind, arguments: { schema } }, decide) {
  const button = (style, label, onclick) => h(`button${style}`, { type: "button", onclick }, label);
  const field = (label) => h("input", { placeholder: label, "aria-label": label, required: kind !== "approval" });
  const withText = (action, input) => () => input.reportValidity() && decide(action, input.value);
  if (kind === "approval") {
    const reason = field(t("Reason, if you reject"));
    return [reason, h(".row", button(".danger", t("Reject"), withText("reject", reason)),
      button(".primary", t("Approve"), () => decide("approve")))];
  }
  if (kind === "unknown") {
    const result = field(t("Its result, if it happened"));
    const retry = () =>
      confirm(t("Run it again? Do so only if you are sure that it did not happen.")) && decide("retry");
    return [result, h(".row", button("", t("No, run it again"), retry),
      button(".primary", t("Yes, it happened"), withText("resolve", result)))];
  }
  const option = (value, label) => button("", label, () => decide("answer", value));
  if (schema.type === "boolean") return h(".row.choices", option(false, t("No")), option(true, t("Yes")));
  if (schema.enum) return h(".row.choices", schema.enum.map((value) => option(value, plain(value))));
  const names = Object.keys(schema.properties ?? {}).join(", ");
  const answer = field(names ? t("JSON with {0}", names) : t("Your answer"));
  return [answer, h(".row", h("button.primary", { onclick: withText("answer", answer) }, t("Send")))];
}
