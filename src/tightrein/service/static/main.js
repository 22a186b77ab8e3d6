// Signing in, the frame, and which page the address names.
import { connection, get, token } from "./api.js";
import { h, put } from "./dom.js";
import { figuresPage } from "./figures.js";
import { inboxPage, watchInbox } from "./inbox.js";
import { empty, loading, problem } from "./parts.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { tryPage } from "./try.js";
import { language, locale, switchLanguage, t } from "./words.js";

const PAGES = {
  runs: { title: t("Runs"), draw: (page) => (page.id ? runPage : runsPage)(page) },
  inbox: { title: t("Inbox"), draw: inboxPage, role: "approve", narrow: true },
  figures: { title: t("Costs"), draw: figuresPage, role: "approve" },
  try: { title: t("Try"), draw: tryPage, role: "submit", narrow: true },
};
const [bar, main, count, offline] = [h("div"), h("main"), h("span.count"), h(".toast", { role: "status" })];
let [me, title, visit, session] = [null, "", new AbortController(), new AbortController()];

const may = (role) => !role || [role, "admin"].includes(me.role);
const entitle = () => (document.title = `${count.textContent && `(${count.textContent}) `}${title} · tightrein`);

function frame() {
  const link = ([name, { title, role }]) =>
    may(role) && h("a", { href: `#/${name}` }, title, name === "inbox" && count);
  put(bar,
    h(".brand", h("img", { src: "static/icon.svg", alt: "", width: 24, height: 24 }), "tightrein"),
    me && h("nav", Object.entries(PAGES).map(link)),
    h("small", me && [me.name, me.scope].filter(Boolean).join(" · ")),
    h("button.quiet", { onclick: switchLanguage, lang: language === "zh" ? "en" : "zh" },
      language === "zh" ? "English" : "中文"),
    me && h("button.quiet", { onclick: () => signOut() }, t("Sign out")));
}

function leave() {
  for (const each of [visit, session]) each.abort();
  [me, count.textContent, main.className] = [null, "", ""];
  frame();
}

function signOut(why) {
  token.forget();
  sessionStorage.clear();
  leave();
  const field = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(field.value.trim());
  };
  put(main, h("form.card.sign-in", { onsubmit },
    h("h1", (title = t("Sign in"))),
    h("label", t("Access token"), field),
    why && problem({ message: why }),
    h("button.primary", t("Sign in")),
    h("small", t("Ask whoever runs this service. The first token is in .tightrein/token, or in TIGHTREIN_TOKEN."))));
  entitle();
  field.focus();
}

const refuse = () => signOut(t("This token is unknown or was revoked."));

async function signIn(secret) {
  if (!/^[ -~]+$/.test(secret)) return refuse(); // a header cannot hold it
  leave();
  token.set(secret);
  const { signal } = (session = new AbortController());
  put(main, loading());
  while (!(me = await get("console/me", {}, signal).catch(() => null))) {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    if (signal.aborted) return;
  }
  frame();
  if (may("approve")) watchInbox(signal, (waiting) => entitle((count.textContent = waiting)));
  route();
}

function route() {
  const given = /^#token=(.*)/.exec(location.hash);
  if (given) {
    history.replaceState(null, "", "#/runs");
    return signIn(decode(given[1]));
  }
  if (!me) return token.get() ? signIn(token.get()) : signOut();
  const [, name, id, search] = /^#\/([a-z]*)\/?([^?]*)\??(.*)/.exec(location.hash) ?? [];
  const page = Object.hasOwn(PAGES, name) ? PAGES[name] : PAGES.runs;
  const query = Object.fromEntries(new URLSearchParams(search));
  const go = (changes) => {
    const kept = Object.entries({ ...query, cursor: "", ...changes }).filter(([, value]) => value);
    location.hash = `#/${name || "runs"}?${new URLSearchParams(kept)}`;
  };
  const used = main.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  visit.abort();
  const { signal } = (visit = new AbortController());
  main.className = page.narrow ? "narrow" : "";
  put(main, may(page.role) ? page.draw({ id: decode(id ?? ""), query, go, signal, may, me })
    : empty(t("This token cannot open this page"), t("Sign in with one that has the role {0}.", page.role)));
  for (const link of bar.querySelectorAll("nav a")) {
    link.ariaCurrent = PAGES[link.hash.slice(2)] === page ? "page" : null;
  }
  entitle((title = page.title));
  scrollTo(0, 0);
  const filter = [...main.querySelectorAll("[aria-label]")].find((each) => each.ariaLabel === used); // it led here
  (filter ?? main.querySelector("h1"))?.focus();
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

connection.addEventListener("refused", refuse);
connection.addEventListener("offline", () => (offline.textContent ||= t("Connection lost. Trying again…")));
connection.addEventListener("online", () => (offline.textContent = ""));
addEventListener("hashchange", route);
// Another tab signed in or out, and what this one does must not go under a name that it does not show.
addEventListener("storage", ({ key }) => key === "tightrein.token" && route(leave()));
document.documentElement.lang = locale;
put(document.body, h("header.top", bar), offline, main);
route();
