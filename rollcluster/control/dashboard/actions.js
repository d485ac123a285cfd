// The buttons, and the line below them that says what came of a click.

import {Unanswered, api} from "./api.js";
import {byId, html, show} from "./dom.js";
import {clock, releaseIdentity, releaseName, toneOf} from "./format.js";
import {troubleWith} from "./incidents.js";
import {allRollouts, isOver, keyOf, rolloutEntry, stateOf} from "./rollouts.js";

const NAMES = {reload: "reload", rollback: "rollback", "reload-reset": "reset"};
const MESSAGE_SECONDS = 60;  // for one that needs no action

let live = null;  // the status, while it is not old
let rollouts = [];  // as last seen
let ours = null;  // the rollout that the last click started
let message = null;  // about the last click's request: {at, text, tone, isWaiting, lost}
let clusterId = null;  // which changes with a stop and a start
let refresh;

export function listenForActions(refreshNow) {
  refresh = refreshNow;
  // A quick rollout can end between the two clicks of a double click, which frees the button.
  const onClick = (id, act) => byId(id).addEventListener("click", event =>
    event.detail > 1 || isOff(event.target) || act(event));
  byId("target").addEventListener("change", () => show(byId("question"), question()));
  byId("all").addEventListener("change", draw);
  onClick("reload", () => send(newRequest("reload")));
  onClick("reset", () => send(newRequest("reload-reset")));
  onClick("rollback", askToRollBack);
  onClick("confirmed", () => send(newRequest("rollback")));
  onClick("outcome", event => event.target.id === "again" && send(message.lost));
}

// Takes null while the master is out of reach.
export function drawActions(status) {
  live = status;
  if (status) {
    if (clusterId !== status.started) [clusterId, ours, message] = [status.started, null, null];
    if (message?.tone === "good" && status.time > message.at + MESSAGE_SECONDS) message = null;
    rollouts = allRollouts(status);
    if (ours) ours = rollouts.find(rollout => keyOf(rollout) === keyOf(ours)) ?? unlisted(ours, status);
    byId("scope").hidden = !status.fleet;
  }
  draw();
}

// A status from before the click lacks our rollout. So does that of a master which never knew it.
const unlisted = (rollout, status) => status.time <= rollout.requested + 1 ? rollout : null;

function draw() {
  const isBusy = Boolean(message?.isWaiting || (ours && !isOver(ours)));
  const refusal = live && rollbackRefusal();
  turnOff("reload", !live || isBusy);
  turnOff("rollback", !live || isBusy || refusal);
  turnOff("reset", !live || message?.isWaiting);
  byId("rollback").title = refusal ?? "Return to the previous release";
  // The question must never name one release while a yes would bring another.
  if (isOff(byId("rollback")) || byId("question").textContent !== question()) byId("confirm").close();

  // Beside a click's message, an earlier outcome would pass for that click's.
  const isNews = rollout => !isOver(rollout) || !message || endOf(rollout) > message.at;
  const rollout = noteworthy();
  show(byId("outcome"),
    message && html("div", {class: message.tone},
      message.text, " ", message.lost && html("button", {id: "again", "aria-disabled": String(!live)}, "Ask again")),
    rollout && isNews(rollout) && rolloutEntry(rollout, toneOf(stateOf(rollout))));
}

const endOf = rollout => rollout.requested + rollout.seconds;

// Not `disabled`, which would take the keyboard's focus from the button that was just pressed.
const turnOff = (id, isOff) => byId(id).setAttribute("aria-disabled", Boolean(isOff));
const isOff = button => button.getAttribute("aria-disabled") === "true";
const isFleetWide = () => Boolean(live.fleet) && byId("all").checked;

function rollbackRefusal() {
  return targets().length > 0 ? null : live.rollback.refusal ?? "No host has a previous release";
}

// What a rollback can return to. The previous release needs no name, and differs between hosts.
function targets() {
  const {release, refusal, earlier} = live.rollback;
  const hasPrevious = isFleetWide() ? live.fleet.rollback.some(host => host.returns_to) : !refusal;
  const named = earlier.map(release => ({name: releaseName(release), release}));
  return hasPrevious ? [{name: "", release}, ...named] : named;
}

// The one under way, or else the one that ended last, if that failed or was ours.
function noteworthy() {
  const known = ours ? [ours, ...rollouts] : rollouts;
  const running = known.find(rollout => !isOver(rollout));
  if (running) return running;
  const last = known.toSorted((a, b) => endOf(b) - endOf(a))[0];
  return last && (stateOf(last) !== "complete" || last === ours) ? last : null;
}

function question() {
  const target = targets().find(({name}) => name === byId("target").value);
  if (!target) return null;
  if (isFleetWide() && !target.name) return ["Roll back all hosts?", ...live.fleet.rollback.map(moveOf)].join("\n");
  const where = isFleetWide() ? " all hosts" : live.fleet ? " this host" : "";
  const trouble = troubleWith(target.release, live);
  return `Roll${where} back to ${releaseIdentity(target.release)}?` +
    (trouble && `\nIt had ${trouble} in the last hour.`);
}

function moveOf({host, release, returns_to}) {
  const now = release ? releaseName(release) : "nothing";
  return returns_to ? `${host} goes from ${now} to ${releaseName(returns_to)}.` : `${host} stays on ${now}.`;
}

function askToRollBack() {
  const label = ({name, release}) => name || (isFleetWide() ? "the previous release" : releaseName(release));
  byId("target").replaceChildren(...targets().map(target => html("option", {value: target.name}, label(target))));
  byId("choice").hidden = targets().length < 2;
  show(byId("question"), question());
  byId("confirm").showModal();
}

function newRequest(route) {
  // The master starts one rollout for each key, so a request can safely be sent again.
  const once = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const to = route === "rollback" ? byId("target").value : "";
  return {route, once, to, isFleetWide: isFleetWide(), at: live.time};
}

async function send(request) {
  const {route, once, to, isFleetWide, at} = request, name = NAMES[route];
  ours = null;
  message = {at, tone: "busy", text: `Asking for a ${name}…`, isWaiting: true};
  draw();
  try {
    const answer = await api(`${route}?${new URLSearchParams({once, all: isFleetWide, ...to && {to}})}`, "POST");
    if (route === "reload-reset") {
      message = {at, ...resetOutcome(answer.hosts, at)};
    } else {
      ours = {...answer, isFleetWide};
      message = null;
    }
  } catch (error) {
    message = error instanceof Unanswered
      ? {at, tone: "bad", lost: request, text: `The ${name} that you asked for at ${clock(at)} may or may not ` +
          `have begun. ${error.message} Asking again cannot start a second one.`}
      : {at, tone: "bad", text: `The ${name} was refused at ${clock(at)}: ${error.message}`};
  }
  draw();
  refresh();
}

function resetOutcome(hosts, at) {
  const missed = Object.entries(hosts ?? {}).filter(([, outcome]) => outcome !== "reset");
  if (missed.length === 0) return {tone: "good", text: `${hosts ? "All hosts were" : "This host was"} reset at ${clock(at)}.`};
  const outcomes = missed.map(([host, outcome]) => `${host} ${outcome}`).join("; ");
  return {tone: "warn", text: `Not every host was reset at ${clock(at)}: ${outcomes}.`};
}
