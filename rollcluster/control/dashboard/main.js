// Asks the master for its status each second, and never lets an old one pass for live.

import {drawActions, listenForActions} from "./actions.js";
import {LoggedOut, api} from "./api.js";
import {charts} from "./charts.js";
import {byId, show} from "./dom.js";
import {age} from "./format.js";
import {allRollouts, isOver} from "./rollouts.js";
import {sectionsAbove, sectionsBelow} from "./sections.js";
import {tiles} from "./tiles.js";
import {drawSilence, drawVerdict} from "./verdict.js";

const POLL_MS = 1000;
const ROLLOUT_POLL_MS = 300;
const OLD_AFTER_MS = 3000;
const MEMORY_POLL_MS = 5000;  // the kernel walks every page of every worker to measure it

let latest = null;  // the last status
let askedAt = Date.now();  // when that was asked for
let memory = {readAt: 0, byPid: new Map()};
let wake = () => {};

async function read() {
  const now = Date.now();
  const readsMemory = now - memory.readAt > MEMORY_POLL_MS ||
    latest?.workers.some(worker => worker.state === "serving" && !memory.byPid.has(worker.pid));
  const [status, traffic] = await Promise.all([
    api(readsMemory ? "status" : "status?memory=0"), api("traffic"),
  ]);
  if (readsMemory) memory = {readAt: now, byPid: new Map(status.workers.map(w => [w.pid, w.memory]))};
  for (const worker of status.workers) worker.memory = memory.byPid.get(worker.pid);
  return [status, traffic];
}

function draw(status, traffic) {
  show(byId("name"), status.name);
  show(byId("where"), `${status.listening.join(", ")} · master ${status.pid}`,
    ` · up ${age(status.uptime)}`);
  show(byId("figures"),
    sectionsAbove(status), tiles(status, traffic), charts(status, traffic), sectionsBelow(status));
  drawVerdict(status);
  drawActions(status);
  document.body.classList.remove("old");
}

function markOld(error) {
  document.body.classList.add("old");
  drawSilence(latest, error);
  drawActions(null);
}

// Returns whether it is worth asking again.
async function refresh() {
  const began = Date.now();
  // Counted from the last status, which is long ago if the computer has slept. A hidden tab's
  // timers are slowed on purpose, so there the wait begins now.
  const patience = document.hidden ? OLD_AFTER_MS : Math.max(askedAt + OLD_AFTER_MS - began, 500);
  const isMarked = document.body.classList.contains("old");
  const overdue = setTimeout(() => isMarked || markOld(new Error("The master has not answered yet.")), patience);
  try {
    const [status, traffic] = await read();
    if (latest && status.version !== latest.version) location.reload();  // its page may differ
    draw(status, traffic);
    [latest, askedAt] = [status, began];
    return true;
  } catch (error) {
    markOld(error);
    return !(error instanceof LoggedOut);  // each further try could bring up a login prompt
  } finally {
    clearTimeout(overdue);
  }
}

function pause() {
  const isRolling = latest && !allRollouts(latest).every(isOver);
  return new Promise(resolve => {
    wake = resolve;
    setTimeout(resolve, isRolling ? ROLLOUT_POLL_MS : POLL_MS);
  });
}

listenForActions(() => wake());
document.addEventListener("visibilitychange", () => wake());
while (await refresh()) await pause();
