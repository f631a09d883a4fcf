// Draws the figures of /status.

const HISTORY_SECONDS = 60;
const TIER_OF_LETTER = { v: "vram", r: "ram", d: "drive" };

/** Returns a bar. Each part is a class and its share of the whole. */
function bar(...parts) {
  const pieces = parts.map(([className, share]) => {
    const piece = element("i", className);
    piece.style.width = `${100 * Math.min(1, Math.max(0, share))}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

function meter(name, share, className) {
  const value = element("span", "", formatShare(share));
  return element("div", "meter", element("span", "", name), bar([className, share]), value);
}

/** Fills a list with names and values, leaving out those without a value. */
function showFigures(list, figures) {
  const known = Object.entries(figures).filter(([, value]) => value);
  update(list, known.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function renderTier(tier, status) {
  const { name, weight_bytes: weights, kv_cache_bytes: cache, used_bytes: used } = tier;
  const whole = tier.budget_bytes ?? status.weight_bytes;
  const other = Math.max(0, (used ?? 0) - weights - cache);
  const notes = [
    name === "VRAM" && status.gpu,
    name === "Drive" && (weights ? "Read when they are needed" : "Every weight is in memory"),
    tier.budget_bytes && `Budget ${formatSize(whole)}`,
    used && `${formatSize(used)} in use`,
    cache && `KV cache ${formatSize(cache)}`,
  ];
  const amount = `${formatSize(weights)} · ${formatShare(weights / status.weight_bytes)}`;
  return element(
    "div",
    `tier ${name.toLowerCase()}`,
    element("p", "", element("b", "", name), element("span", "amount", amount)),
    bar(["", weights / whole], ["faint", cache / whole], ["other", other / whole]),
    element("small", "muted", notes.filter(Boolean).join(" · ")),
  );
}

/** Paints a cell for each expert, with a row for each layer. */
function paintExperts(layers) {
  const canvas = byId("experts");
  const columns = Math.max(...layers.map((layer) => layer.length));
  const cell = Math.max(1, Math.floor(720 / columns));
  const gap = cell >= 5 ? 1 : 0;
  const row = Math.min(24, Math.max(4, Math.floor(300 / layers.length)));
  Object.assign(canvas, { width: columns * cell, height: layers.length * row });
  const context = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  for (const [letter, tier] of Object.entries(TIER_OF_LETTER)) {
    context.fillStyle = style.getPropertyValue(`--${tier}`);
    layers.forEach((layer, y) => {
      for (let x = layer.indexOf(letter); x >= 0; x = layer.indexOf(letter, x + 1)) {
        context.fillRect(x * cell, y * row, cell - gap, row - gap);
      }
    });
  }
}

class Panel {
  #history = []; // the rates between snapshots
  #previous = null;

  show(status) {
    this.#record(status);
    this.#showSpeed(status);
    byId("weights").textContent = formatSize(status.weight_bytes);
    update(byId("tiers"), status.tiers.map((tier) => renderTier(tier, status)));
    this.#showExperts(status);
    this.#showBottleneck(status.decoding);
    this.#showTotals(status);
  }

  #record({ seconds, totals }) {
    if (this.#previous && seconds < this.#previous.seconds) this.#history = []; // It has restarted.
    else if (this.#previous && seconds > this.#previous.seconds) {
      const from = this.#previous.seconds;
      const rate = (name) => (totals[name] - this.#previous.totals[name]) / (seconds - from);
      const [tokens, bytes] = [rate("answer_tokens"), rate("drive_read_bytes")];
      this.#history.push({ from, to: seconds, tokens, bytes });
    }
    this.#history = this.#history.filter(({ to }) => to > seconds - HISTORY_SECONDS);
    this.#previous = { seconds, totals };
  }

  #showSpeed({ seconds, decoding, prompt_tokens_per_second: reading }) {
    byId("speed").textContent = decoding ? formatRate(decoding.tokens / decoding.seconds) : "–";
    const most = Math.max(...this.#history.map(({ tokens }) => tokens)) || 1;
    const x = (time) => 300 * (1 - (seconds - time) / HISTORY_SECONDS);
    const y = (tokens) => 39 - (37 * tokens) / most;
    const points = this.#history.flatMap(({ from, to, tokens }) => [x(from), y(tokens), x(to), y(tokens)]);
    const [area, line] = byId("history").children;
    line.setAttribute("points", points.join(" "));
    area.setAttribute("points", points.length ? [points[0], 40, ...points, 300, 40].join(" ") : "");
    showFigures(byId("rates"), {
      "Latest prompt": reading && `${formatRate(reading)} tokens/s`,
      "Read from the drive": `${formatSize(this.#history.at(-1)?.bytes ?? 0)}/s`,
      "Read for each token": decoding && formatSize(decoding.drive_read_bytes / decoding.tokens),
    });
  }

  #showExperts({ experts, decoding, gpu }) {
    byId("mixture").hidden = !experts.length;
    if (!experts.length) return;
    byId("expert-count").textContent = `${formatCount(experts.join("").length)} in ${experts.length} layers`;
    paintExperts(experts);
    const hits = decoding?.expert_hit_rates;
    const rows = hits && [
      element("small", "muted", "Where the latest decoding found them"),
      gpu && meter("VRAM", hits.vram, "vram"),
      meter("RAM", hits.ram, "ram"),
      meter("Prefetched", hits.prefetched, "drive faint"),
      meter("Missed", hits.missed, "drive"),
    ];
    update(byId("expert-hits"), (rows ?? []).filter(Boolean));
  }

  #showBottleneck(decoding) {
    byId("bound").textContent = decoding?.bound ?? "";
    say(byId("verdict"), decoding?.verdict ?? "It is known once an answer has been decoded.");
    const classes = { Drive: "drive", "CPU kernels": "ram", GPU: "vram", "PCIe link": "vram faint" };
    const shares = Object.entries(decoding?.busy_shares ?? {});
    update(byId("busy"), shares.map(([name, share]) => meter(name, share, classes[name] ?? "other")));
  }

  #showTotals({ totals, prefix_bytes: prefixes }) {
    const prompts = totals.prompt_tokens + totals.cached_tokens;
    const drafts = totals.draft_tokens;
    showFigures(byId("totals"), {
      "Weights found in memory": totals.weight_hit_rate !== null && formatShare(totals.weight_hit_rate),
      "Prompt tokens cached": prompts && `${formatShare(totals.cached_tokens / prompts)} of ${formatCount(prompts)}`,
      "Draft tokens accepted": drafts && `${formatShare(totals.accepted_tokens / drafts)} of ${formatCount(drafts)}`,
      "Tokens answered": formatCount(totals.answer_tokens),
      "Prefixes kept": prefixes && formatSize(prefixes),
      "Read from the drive": formatSize(totals.drive_read_bytes),
    });
  }
}
