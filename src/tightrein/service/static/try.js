// A conversation with an agent, with its steps as they come.
import { get, listen, post, watch } from "./api.js";
import { h, put, show, sync } from "./dom.js";
import { badge, choice, empty, facts, heading, loading, problem, prose, readable, runLink } from "./parts.js";
import { step } from "./steps.js";
import { money, t } from "./words.js";

// randomUUID is missing from a page that is served over plain HTTP.
const newId = () =>
  `try-${[...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("")}`;

export function tryPage({ query, go, signal, me }) {
  const [tools, body] = [h(".row"), h(".stack", loading())];
  let agents;
  watch(signal, 2, body, async () => {
    if (agents) return;
    agents = await get("agents", {}, signal);
    const agent = agents.find(({ name }) => name === query.agent) ?? agents[0];
    const key = JSON.stringify(["tightrein.try", me.name, agent.name]);
    const restart = () => {
      sessionStorage.removeItem(key);
      dispatchEvent(new Event("hashchange"));
    };
    put(tools, choice(t("Agent"), agents.map(({ name }) => [name, name]), agent.name, (agent) => go({ agent })),
      h("button", { onclick: restart }, t("New conversation")));
    put(body, conversation(agent, key, signal));
  });
  return [heading(t("Try an agent"), tools), body];
}

/** It is kept for the tab, so that it outlasts a visit to the inbox. */
function conversation({ name, description, input_schema: schema }, key, signal) {
  const kept = JSON.parse(sessionStorage.getItem(key)) ?? { session: newId(), turns: [] };
  const chat = h("ol.chat", { "aria-live": "polite" }, kept.turns.map((each) => turn(each, signal)));
  const intro = empty(description || name, t("These are real runs: they cost money, and their tools act."));
  const names = Object.keys(schema.properties ?? {}).join(", ");
  const placeholder = names ? t("Text, or JSON with {0}", names) : t("Write a message");
  // Enter also confirms a word in a Chinese input method.
  const onkeydown = (event) =>
    event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229 && onsubmit(event);
  const field = h("textarea", { rows: 2, placeholder, "aria-label": t("Write a message"), onkeydown });
  field.oninput = () => (id = newId());
  const [trouble, form] = [h(".stack"), h("form.composer", { onsubmit }, field, h("button.primary", t("Send")))];
  let id = newId(); // the same text sent again, after an answer was lost, is the same run

  async function onsubmit(event) {
    event.preventDefault();
    if (form.ariaBusy || !field.value.trim()) return;
    form.ariaBusy = field.readOnly = true;
    try {
      const [input, session] = schema.type === "string" ? [field.value, kept.session] : [valueOf(field.value), null];
      const run = await post("runs", {}, { agent: name, input, id, session });
      kept.turns.push({ id: run.id, scope: run.scope, input: field.value });
      sessionStorage.setItem(key, JSON.stringify(kept));
      chat.append(turn(kept.turns.at(-1), signal));
      [field.value, intro.hidden] = ["", true];
      put(trouble);
      scrollTo(0, document.body.scrollHeight);
    } catch (error) {
      put(trouble, problem(error));
    }
    [form.ariaBusy, field.readOnly] = [null, false];
  }
  intro.hidden = kept.turns.length > 0;
  return [intro, chat, trouble, form];
}

function valueOf(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function turn({ id, scope, input }, page) {
  const [steps, reply, ended] = [h("ol.steps"), h("div", loading()), new AbortController()];
  const signal = AbortSignal.any([page, ended.signal]);
  let listening;
  const refresh = watch(signal, 2, reply, async () => {
    const run = await get("runs/_", { id, scope }, signal);
    const atEnd = innerHeight + scrollY > document.body.scrollHeight - 120;
    sync(steps, run.calls, ({ key }) => key, (call) => step(run, call));
    show(reply, { ...run, calls: null }, answer);
    if (atEnd) scrollTo(0, document.body.scrollHeight);
    if (!["queued", "running", "waiting"].includes(run.status)) ended.abort();
    // A browser has few connections to a host, so a run that waits is left to the poll.
    if (run.status === "waiting") listening = listening?.abort();
    else if (!signal.aborted && !listening) {
      listening = new AbortController();
      listen(run, AbortSignal.any([signal, listening.signal]), () => refresh()).catch(() => {});
    }
  });
  return h("li", h(".bubble.mine", prose(input)), steps, reply);
}

const answer = (run) =>
  h(".reply",
    run.text && h(".bubble", run.pending.length ? t("This waits for a person or a timer.") : readable(run.text)),
    h(".line", badge(run.status), facts(money(run.cost?.text), h("a", { href: runLink(run) }, t("Open this run")))));
