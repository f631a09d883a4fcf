// Asks for the key where the server wants one, and polls the figures while the tab is in view.

const POLL_MILLISECONDS = 1000;
const STALE_SECONDS = 3;

const chat = new Chat();
const panel = new Panel();
let hasModels = false;
let nextPoll;

function showActivity(text, state) {
  say(byId("activity"), text);
  byId("activity").className = state;
  byId("panel").classList.toggle("stale", state === "lost");
}

function describeActivity({ running_sequences: running, waiting_sequences: waiting, age_seconds: age }) {
  const parts = [
    running && `${running} running`,
    waiting && `${waiting} waiting`,
    age > STALE_SECONDS && `figures ${Math.round(age)} s old`,
  ];
  return parts.filter(Boolean).join(" · ") || "Idle";
}

async function loadModels() {
  const { data } = await (await call("v1/models")).json();
  const select = byId("models");
  const chosen = select.value;
  select.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
  select.hidden = data.length < 2;
  say(byId("model-name"), select.hidden ? data[0].id : "");
}

function askForKey() {
  const wasGiven = sessionStorage.getItem(KEY_ITEM) !== null;
  sessionStorage.removeItem(KEY_ITEM);
  byId("app").hidden = byId("models").hidden = byId("model-name").hidden = true;
  byId("unlock").hidden = false;
  say(byId("key-error"), wasGiven ? "That key is wrong." : "");
  showActivity("Locked", "");
  byId("key").focus();
}

async function poll() {
  try {
    const status = await (await call("status", undefined, AbortSignal.timeout(10_000))).json();
    if (!hasModels) await loadModels();
    hasModels = true;
    byId("app").classList.toggle("without-chat", !status.chats);
    if (byId("app").hidden) {
      byId("app").hidden = false;
      byId("unlock").hidden = true;
      byId("draft").focus();
    }
    byId("attach").hidden = !status.takes_images;
    panel.show(status);
    showActivity(describeActivity(status), status.running_sequences ? "busy" : "idle");
  } catch (error) {
    hasModels = false; // The server may come back with another model.
    if (error.status === 401) return askForKey();
    showActivity(error instanceof ServerError ? error.message : "No connection", "lost");
  }
  clearTimeout(nextPoll);
  if (!document.hidden) nextPoll = setTimeout(poll, POLL_MILLISECONDS);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  byId("key").value = "";
  poll();
};

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.onclick = () => {
    document.body.dataset.view = tab.dataset.view;
    for (const each of tabs) each.ariaPressed = String(each === tab);
  };
}

document.onvisibilitychange = () => {
  if (!document.hidden && byId("unlock").hidden) poll();
};
poll();
