// The server renders every page. This script fetches them with the sign-in's key in a header,
// keeps them current or says that they are not, and sends each action once.

import { morph, morphChildren } from "/static/morph.js";

const KEY = "slotwise-session";
const RETRY_MS = 3000;
const PATIENCE_MS = 5000;
const GIVE_UP_MS = 35_000;
const HOLD_MS = 800;
const SILENT = "The server is not answering.";

const byId = (id) => document.getElementById(id);
const localTime = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

// Talking to the server

function request(url, options) {
  const key = localStorage.getItem(KEY);
  const headers = { "Time-Zone": Intl.DateTimeFormat().resolvedOptions().timeZone };
  if (key) headers.Authorization = `Session ${key}`;
  return fetch(url, { signal: AbortSignal.timeout(GIVE_UP_MS), ...options, headers, credentials: "omit" });
}

function parse(text) {
  const html = new DOMParser().parseFromString(text, "text/html");
  for (const time of html.querySelectorAll("time[datetime]")) time.textContent = localTime(time.dateTime);
  // A narrow screen has no room for a table's head, so each cell shows its own label.
  for (const cell of html.querySelectorAll("td")) {
    if (cell.textContent.trim()) cell.dataset.label = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
    else cell.replaceChildren();
  }
  return html;
}

const complaintOf = (html) => html.querySelector("#error p")?.textContent ?? SILENT;

async function fetchHtml(url, signal = AbortSignal.timeout(GIVE_UP_MS)) {
  try {
    const response = await request(url, { signal });
    return { status: response.status, url: response.url, html: parse(await response.text()) };
  } catch {
    return { status: 503, html: parse("") };
  }
}

function say(message, isError = false) {
  const toast = document.createElement("p");
  toast.className = isError ? "toast bad" : "toast";
  toast.textContent = message;
  byId("toasts").replaceChildren(toast);
  setTimeout(() => toast.remove(), isError ? 15_000 : 8000);
}

// Keeping the page current

let shown = { url: new URL(location), at: null };
let isArriving = true;
let loading = new AbortController();
let nextLoad;

function admitStale(cause) {
  const since = shown.at ? ` What you see is from ${localTime(shown.at)}.` : "";
  byId("stale").textContent = `${cause}${since} Trying again…`;
}

async function load() {
  clearTimeout(nextLoad);
  loading.abort();
  const mine = (loading = new AbortController());
  const isOld = Date.now() - shown.at > 3 * PATIENCE_MS && shown.at;
  const slow = setTimeout(() => admitStale("The server is slow to answer."), isOld ? 1000 : PATIENCE_MS);
  const limit = setTimeout(() => mine.abort(), GIVE_UP_MS);
  const { status, url, html } = await fetchHtml(location.href, mine.signal);
  [slow, limit].forEach(clearTimeout);
  if (mine !== loading) return;
  // A page from before an outage tells more than an error does, unless the user asked for another.
  const isShown = html.getElementById("page") && (status < 500 || isArriving || byId("error"));
  if (isShown) show(html, new URL(url));
  else admitStale(complaintOf(html));
  if (status === 401 && isShown) return;
  const pauseMs = isShown && status < 500 ? byId("page").dataset.refreshSeconds * 1000 : RETRY_MS;
  nextLoad = setTimeout(() => document.hidden || load(), pauseMs);
}

function show(html, url) {
  const [live, fresh] = [byId("page"), html.getElementById("page")];
  const isSamePage = url.pathname === shown.url.pathname && live.dataset.user === fresh.dataset.user;
  const targets = targetsInReach();
  if (isSamePage) morph(live, fresh);
  else live.replaceWith(fresh);
  if (isArriving) arrive(url, isSamePage);
  if (targetsInReach().some((target, at) => target && target !== targets[at])) holdActions();
  document.title = html.title;
  byId("stale").textContent = "";
  shown = { url, at: Date.now() };
  revealSignIn();
  document.querySelectorAll("[data-source]").forEach(loadPart);
}

function arrive(url, isSamePage) {
  isArriving = false;
  retryId = crypto.getRandomValues(new Uint32Array(4)).join("-");
  history.replaceState(history.state, "", url);
  for (const form of document.querySelectorAll("form[method=get]")) form.reset();
  if (!isSamePage && shown.at) byId("main")?.focus({ preventScroll: true });
  if (history.state) scrollTo(0, history.state.top);
  centreCurrentTask();
}

// A workflow may be wider than the screen. Only its box scrolls, so the page stays where it is.
function centreCurrentTask() {
  const task = document.querySelector(".graph [aria-current]");
  if (!task) return;
  const box = task.closest(".scrolls");
  const [inner, outer] = [task, box].map((element) => element.getBoundingClientRect());
  box.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
}

function go(url, { keepPlace = false } = {}) {
  history.replaceState({ top: scrollY }, "");
  history.pushState({ top: keepPlace ? scrollY : 0 }, "", url);
  return reload();
}

function reload() {
  isArriving = true;
  return load();
}

function revealSignIn() {
  byId("sign-in")?.removeAttribute("hidden");
  byId("token")?.focus();
}

// A part is slow or large, so it is fetched by itself, whenever the page gives it a new source.
async function loadPart(part) {
  const { source, loaded } = part.dataset;
  if (part.ariaBusy || source === loaded) return;
  part.ariaBusy = "true";
  const { status, html } = await fetchHtml(source);
  const isAtEnd = part.scrollHeight - part.scrollTop - part.clientHeight < 24;
  const content = status === 200 && html.getElementById("part");
  if (content) morphChildren(part, content);
  else part.textContent = complaintOf(html);
  if (isAtEnd) part.scrollTop = part.scrollHeight;
  part.dataset.loaded = content ? source : "";
  part.ariaBusy = null;
}

// Acting

let pointer = [-1, -1];
let holds = 0;
// It stays the same while a page is open, so the server can tell a repeat from a new retry.
let retryId;

const targetsInReach = () =>
  [document.elementFromPoint(...pointer), document.activeElement].map(
    (element) => element?.closest("form[method=post]")?.action,
  );

// No action is taken while one is under way, nor just after another has come under the pointer or
// the focus. That click was meant for what was there before.
async function holdActions(work) {
  document.body.classList.toggle("holding", ++holds > 0);
  await work;
  setTimeout(() => document.body.classList.toggle("holding", --holds > 0), HOLD_MS);
}

async function send(url, fields) {
  const body = new URLSearchParams([...fields, ["retry_id", retryId]]);
  const reply = await request(url, { method: "POST", body })
    .then((response) => response.json())
    .catch(() => ({ error: "No answer came, so this may or may not have been done." }));
  if ("session" in reply) {
    reply.session ? localStorage.setItem(KEY, reply.session) : localStorage.removeItem(KEY);
    byId("toasts").replaceChildren();
    return reload();
  }
  say(reply.error ?? reply.message, "error" in reply);
  return reply.location ? go(reply.location) : load();
}

async function download(button) {
  button.disabled = true;
  try {
    const response = await request(button.dataset.download, { signal: null });
    if (!response.ok) return say(complaintOf(parse(await response.text())), true);
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: button.dataset.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), GIVE_UP_MS);
  } catch {
    say("The download broke off.", true);
  } finally {
    button.disabled = false;
  }
}

addEventListener("pointermove", (event) => (pointer = [event.clientX, event.clientY]));

addEventListener("click", (event) => {
  if (event.target.dataset.download) return download(event.target);
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const href = link.getAttribute("href");
  if (href === "#main") byId("main").focus();
  else go(href, { keepPlace: Boolean(link.closest(".choices, #elements .pager")) });
});

addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
});

addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const fields = [...new FormData(form, event.submitter)].filter(([, value]) => value);
  if (form.method === "get") {
    const url = new URL(`?${new URLSearchParams(fields)}`, form.action);
    go(url, { keepPlace: url.pathname === location.pathname });
  } else if (form.dataset.anyTime !== undefined) {
    send(form.action, fields);
  } else if (!holds && (!form.dataset.confirm || confirm(form.dataset.confirm))) {
    holdActions(send(form.action, fields));
  }
});

addEventListener("change", (event) => {
  if (event.target.matches("form[method=get] select")) event.target.form.requestSubmit();
});

async function start() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (!ticket) return localStorage.getItem(KEY) ? reload() : revealSignIn();
  history.replaceState(null, "", location.pathname + location.search);
  await send("/sign-in", [["ticket", ticket]]);
}

history.scrollRestoration = "manual";
addEventListener("popstate", start);
addEventListener("storage", load);
document.addEventListener("visibilitychange", () => document.hidden || byId("sign-in") || load());
start();
