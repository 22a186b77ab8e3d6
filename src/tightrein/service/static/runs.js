// The live list of runs.
import { get, watch } from "./api.js";
import { h, put, sync } from "./dom.js";
import { badge, choice, empty, facts, heading, loading, prose, runLink } from "./parts.js";
import { STATUSES, moment, money, t } from "./words.js";

const keyOf = ({ scope, id }) => JSON.stringify([scope, id]);

/** JSON, which may be cut short, is told by its texts. */
function gist(input) {
  const texts = input.startsWith('{"') ? [...input.matchAll(/":"((?:[^"\\]|\\.)+)/g)] : [];
  return texts.map(([, text]) => text.replaceAll("\\n", " ")).join(" · ") || input;
}

const row = (run) =>
  h("li", h("a", { href: runLink(run) },
    badge(run.status),
    h(".input", prose(gist(run.input))),
    facts(run.agent, prose(run.id), run.scope && prose(run.scope)),
    h(".cost", run.cost?.amount === 0 ? "–" : money(run.cost?.text)),
    h("time", moment(run.created))));

export function runsPage({ query: { status, agent, scope, cursor }, go, signal, me }) {
  const [list, below, older] = [h("ol"), h("div", loading()), h("button", { hidden: true }, t("Older"))];
  const news = h("button.toast", { onclick: () => scrollTo(0, 0) ?? draw(false) });
  let [page, shown] = [null, []];

  // While someone may be reading or aiming, rows change where they are, and new ones wait behind a button.
  const isInUse = () =>
    scrollY > 0 || list.matches(matchMedia("(hover)").matches ? ":focus-within, :hover" : ":focus-within");
  function draw(hold) {
    const fresh = new Map(page.items.map((run) => [keyOf(run), run]));
    shown = hold && shown.length ? shown.map((run) => fresh.get(keyOf(run)) ?? run) : page.items;
    sync(list, shown, keyOf, row);
    const changed = shown.map(keyOf).join() !== page.items.map(keyOf).join();
    news.textContent = changed ? t("Show the latest runs") : "";
    const none = status || agent || scope ? t("No runs match") : t("No runs yet");
    put(below, !shown.length && empty(none, t("They appear here as they start.")));
    if (!changed) [older.hidden, older.onclick] = [!page.cursor, go.bind(null, { cursor: page.cursor })];
  }
  watch(signal, 2, below, async () => {
    page = await get("runs", { status, agent, scope, cursor }, signal);
    draw(isInUse());
  });

  const agents = choice(t("Agent"), [["", t("All agents")]], "", (agent) => go({ agent }));
  const offer = (all) => {
    for (const name of new Set([...all.map(({ name }) => name), agent || all[0].name])) {
      agents.append(h("option", { value: name, selected: name === agent }, name));
    }
  };
  get("agents", {}, signal).then(offer, () => {});
  const onchange = ({ target }) => go({ scope: target.value.trim() });
  return [
    heading(t("Runs"), h(".row.filters",
      choice(t("Status"), [["", t("Any status")], ...Object.entries(STATUSES)], status, (status) => go({ status })),
      agents,
      !me.scope &&
        h("input", { size: 12, value: scope, placeholder: t("Scope"), "aria-label": t("Scope"), onchange }))),
    news, h(".card.runs", list, below),
    h(".row", cursor && h("button", { onclick: () => go({}) }, t("Newest")), older),
  ];
}
