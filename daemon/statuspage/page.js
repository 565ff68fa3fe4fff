"use strict";

const refreshMillis = 1000;
const shownDecisions = 20;
const absent = "–";

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");

// Every string reaches the page through append, which makes text nodes.
function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat());
  return node;
}

const number = (n) => (n == null ? absent : n.toLocaleString("en"));
const percent = (share) => (share == null ? absent : `${Math.round(100 * share)}%`);
const note = (text) => (text ? el("small", "", text) : "");
const state = (text, tone) => el("span", `state ${tone ?? ""}`, text);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

function millis(ms) {
  if (!ms) return absent;
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

function uptime(since) {
  const seconds = Math.max(0, (Date.now() - new Date(since)) / 1000);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function bar(text, share, tone = "") {
  const fill = el("span", "");
  fill.style.width = `${100 * Math.min(share || 0, 1)}%`;
  return [text, el("span", `bar ${tone}`, fill)];
}

// A column is its heading, its cell's content for an item, and an optional class.
function fill(id, items, columns, whenEmpty) {
  const row = (tag, content) => el("tr", "", columns.map((column) => el(tag, column[2] ?? "", content(column))));
  if (items.length === 0) {
    byId(id).replaceChildren(el("tr", "", el("th", "", whenEmpty)));
    return;
  }
  byId(id).replaceChildren(
    el("thead", "", row("th", ([heading]) => heading)),
    el("tbody", "", items.map((item) => row("td", ([, cell]) => cell(item)))),
  );
}

const tones = new Map([
  ["healthy", "good"], ["available", "good"], ["draining", "wary"], ["drained", "wary"],
  ["loading", "wary"], ["unhealthy", "bad"], ["missing", "bad"], ["invalid", "bad"],
  ["on", "good"], ["mismatch", "bad"],
]);

function showSummary(status, endpoints) {
  const measured = endpoints.filter((e) => e.hit_rate != null && e.requests > 0);
  const hitRate = sum(measured, (e) => e.hit_rate * e.requests) / sum(measured, (e) => e.requests);
  const tiles = [
    ["Healthy endpoints", `${endpoints.filter((e) => e.state === "healthy").length} of ${endpoints.length}`],
    ["Open requests", number(sum(endpoints, (e) => e.inflight))],
    ["Queued here", number(status.queued)],
    ["Hit rate", measured.length ? percent(hitRate) : absent],
    ["Requests", number(sum(endpoints, (e) => e.requests))],
    ["Failed attempts", number(sum(endpoints, (e) => e.failures))],
  ];
  if (status.cache_waiting > 0) {
    tiles.push(["Waiting for cache room", number(status.cache_waiting)], ["Cache short by", `${number(status.cache_missing_tokens)} tokens`]);
  }
  if (status.peers) {
    tiles.push(["Waiting at a leader", number(status.peers.waiting)], ["Placed without a leader", number(status.peers.placed_without_leader)]);
  }
  byId("summary").replaceChildren(...tiles.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))));
}

function showEndpoints(status, endpoints) {
  const busiest = Math.max(1, ...endpoints.map((e) => e.inflight));
  const gone = (status.drained ?? [])
    .filter((url) => !endpoints.some((e) => e.url === url))
    .map((url) => ({ id: url, state: "drained", reason: "not in the fleet at present" }));
  const place = (e) => [e.pool, e.role === "both" ? "" : e.role].filter(Boolean).join(", ");
  fill("endpoints", [...endpoints, ...gone], [
    ["Endpoint", (e) => [e.id, note(place(e))]],
    ["State", (e) => [state(e.state, tones.get(e.state)), note(e.reason)]],
    ["Models", (e) => [(e.models ?? []).join(", ") || absent, note(e.adapters?.join(", "))]],
    ["Open", (e) => [...bar(number(e.inflight), e.inflight / busiest), note(e.inflight_elsewhere && `${e.inflight_elsewhere} elsewhere`)], "number"],
    ["Running / waiting", (e) => (e.load ? `${e.load.running} / ${e.load.waiting}` : absent), "number"],
    ["KV in use", (e) => [percent(e.load?.kv_usage), note(e.kv_events && `events: ${e.kv_events}`)], "number"],
    ["Hit rate", (e) => bar(percent(e.hit_rate), e.hit_rate, "warm"), "number"],
    ["TTFT p50", (e) => millis(e.ttft?.p50_ms), "number"],
    ["p90", (e) => millis(e.ttft?.p90_ms), "number"],
    ["Requests", (e) => number(e.requests), "number"],
  ], "No endpoints yet.");
}

function showTokenizers(status, endpoints) {
  const agreement = (t) => {
    const verdicts = endpoints.flatMap((e) => Object.entries(e.tokenizers ?? {}).filter(([model]) => model === t.model).map(([, a]) => [e, a]));
    return [
      verdicts.length ? `${verdicts.filter(([, a]) => a.verdict === "agrees").length} of ${verdicts.length}` : absent,
      ...verdicts.filter(([, a]) => a.verdict === "differs").map(([e, a]) => el("small", "bad", `${e.id}: ${a.detail}`)),
    ];
  };
  const outcomes = (t) => Object.entries(t.outcomes ?? {}).filter(([, n]) => n > 0).map(([name, n]) => `${number(n)} ${name}`);
  fill("tokenizers", status.tokenizers ?? [], [
    ["Model", (t) => [t.model, note(t.revision)]],
    ["State", (t) => [state(t.state, tones.get(t.state)), note(t.reason)]],
    ["Fast encoder", (t) => [t.fast_encoder ? state(t.fast_encoder, tones.get(t.fast_encoder)) : absent, note(t.fast_encoder_reason)]],
    ["Engines agreeing", agreement],
    ["Requests", (t) => outcomes(t).join(", ") || absent],
  ], "None configured. Requests are matched by their text.");
}

function showPeers(peers) {
  byId("elections").closest("section").hidden = !peers;
  const role = (e) => (e.without_leader
    ? state(e.deputy_stands_in ? "the deputy stands in" : "placing alone", "bad")
    : state(e.leading ? "leading" : "following", "good"));
  fill("elections", peers?.elections ?? [], [
    ["Models", (e) => e.models.join(", ")],
    ["Leader", (e) => [e.leader || absent, note(peers.error && `last known: ${peers.error}`)]],
    ["Deputy", (e) => e.deputy || absent],
    [`This balancer, ${peers?.address}`, (e) => [role(e), note(e.error ?? e.without_leader?.replace("_", " "))]],
  ], "No model is known yet.");
}

function show(status) {
  const endpoints = status.endpoints ?? [];
  const { steering, relay, reason } = status.fast_path;
  byId("about").textContent = [
    status.version, status.listen, `policy ${status.policy}`,
    steering ? "steering on" : `steering off${reason ? ` (${reason})` : ""}`,
    relay && "kernel relay on", `up ${uptime(status.started)}`,
  ].filter(Boolean).join(" · ");
  showSummary(status, endpoints);
  showEndpoints(status, endpoints);
  showTokenizers(status, endpoints);
  showPeers(status.peers);
  byId("discovery").closest("section").hidden = !status.discovery?.length;
  fill("discovery", status.discovery ?? [], [
    ["Source", (s) => `${s.kind} ${s.name}`],
    ["State", (s) => (s.error ? [state("last known", "bad"), note(s.error)] : state("current", "good"))],
    ["Endpoints", (s) => number(s.endpoints), "number"],
  ], "");
  fill("recent", (status.recent ?? []).slice(0, shownDecisions), [
    ["Time", (d) => new Date(d.time).toLocaleTimeString("en-GB")],
    ["Request", (d) => el("span", "quiet", d.request_id)],
    ["Model", (d) => d.model],
    ["Endpoint", (d) => d.endpoint || absent],
    ["Affinity", (d) => d.affinity || absent],
    ["Prompt", (d) => number(d.prompt_tokens), "number"],
    ["Predicted", (d) => number(d.predicted_cached_tokens), "number"],
    ["Cached", (d) => bar(number(d.cached_tokens), d.cached_tokens / d.prompt_tokens, "warm"), "number"],
    ["TTFT", (d) => millis(d.ttft_ms), "number"],
    ["Status", (d) => el("span", d.status >= 400 ? "bad" : "", number(d.status || null)), "number"],
  ], "No requests yet.");
}

function headline(text, tone, ...notices) {
  byId("ready").textContent = text;
  byId("ready").className = `state ${tone}`;
  document.title = `warmpath: ${text}`;
  const shown = notices.filter(Boolean);
  // A screen reader would repeat a notice that is replaced by itself.
  if (byId("notices").textContent !== shown.join("")) byId("notices").replaceChildren(...shown.map((text) => el("p", "", text)));
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  const response = await fetch("api/status", {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(10 * refreshMillis),
  });
  byId("login").hidden = response.status !== 401;
  if (response.status === 401) {
    main.hidden = true;
    headline("token needed", "wary", token && "That token was refused.");
    return;
  }
  const status = await response.json();
  if (!response.ok) throw new Error(status.error?.message ?? response.statusText);
  show(status);
  main.hidden = false;
  main.className = "";
  headline(status.ready ? "ready" : "not ready", status.ready ? "good" : "bad",
    status.reason, status.reload_error && `The last reload was refused: ${status.reload_error}`);
}

async function poll() {
  if (byId("pause").ariaPressed !== "true" && !document.hidden) {
    await refresh().catch((error) => {
      main.className = "stale";
      headline("no answer", "bad", `The daemon does not answer: ${error.message}`);
    });
  }
  setTimeout(poll, refreshMillis);
}

byId("pause").addEventListener("click", ({ target }) => {
  const pausing = target.ariaPressed !== "true";
  target.ariaPressed = pausing;
  target.textContent = pausing ? "Resume" : "Pause";
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can carry only ASCII; anything else would make fetch throw instead of being refused.
  sessionStorage.setItem("token", byId("token").value.replace(/[^!-~]/g, ""));
  byId("token").value = "";
});
poll();
