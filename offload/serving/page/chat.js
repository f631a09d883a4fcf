// The conversation. It lives only in this tab's memory.

const MOST_IMAGE_BYTES = 10e6; // As base64, this still fits in a request.
const DRAW_MILLISECONDS = 60; // The browser may share its cores with the model.

/** One answer on the page. */
class AnswerView {
  content = "";
  reasoning = "";
  #isDrawDue = false;
  #thoughts = element("div");
  #details = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts);
  #text = element("div", "text");
  #footer = element("footer", "muted");
  root = element("article", "assistant", this.#details, this.#text, this.#footer);

  constructor() {
    this.#details.hidden = true;
    this.root.ariaBusy = "true";
  }

  add(delta) {
    if (delta.reasoning_content && !this.reasoning) this.#details.open = true;
    if (delta.content && !this.content) this.#details.open = false;
    this.reasoning += delta.reasoning_content ?? "";
    this.content += delta.content ?? "";
    if (!this.#isDrawDue) setTimeout(() => this.#draw(), DRAW_MILLISECONDS);
    this.#isDrawDue = true;
  }

  end(note, isError = false) {
    this.#draw();
    keepingEndInView(() => (this.#footer.textContent = note));
    this.#footer.className = isError ? "error" : "muted";
    this.root.ariaBusy = "false";
  }

  #draw() {
    this.#isDrawDue = false;
    keepingEndInView(() => {
      this.#details.hidden = !this.reasoning;
      update(this.#thoughts, renderMarkdown(this.reasoning));
      update(this.#text, renderMarkdown(this.content));
    });
  }
}

/** Follows a growing answer, unless the reader has scrolled away from its end. */
function keepingEndInView(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function thumbnail(url) {
  return Object.assign(element("img"), { src: url, alt: "An attached image" });
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

class Chat {
  #messages = [];
  #images = []; // the data URLs that go with the next message
  #stopper = null; // It is set while an answer arrives.

  constructor() {
    const draft = byId("draft");
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    draft.oninput = () => this.#setDraft(draft.value);
    draft.onkeydown = (event) => {
      const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
      event.preventDefault();
      this.#send();
    };
    draft.onpaste = ({ clipboardData }) => {
      if (!byId("attach").hidden) this.#attach([...clipboardData.files]);
    };
    byId("stop").onclick = () => this.#stopper?.abort();
    byId("new-chat").onclick = () => this.clear();
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
  }

  clear() {
    this.#stopper?.abort();
    this.#messages = [];
    this.#setImages([]);
    byId("messages").replaceChildren();
    say(byId("composer-error"), "");
    byId("draft").focus();
  }

  async #send() {
    const text = byId("draft").value;
    const images = this.#images;
    if (this.#stopper || !(text.trim() || images.length)) return;
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = images.length ? [...parts, { type: "text", text }] : text;
    const question = element("article", "user", ...images.map(thumbnail), element("p", "", text));
    const answer = new AnswerView();
    const messages = this.#messages; // A new chat replaces the list, and so ignores this answer.
    messages.push({ role: "user", content });
    byId("messages").append(question, answer.root);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    say(byId("composer-error"), "");
    this.#setDraft("");
    this.#setImages([]);
    this.#setStopper(new AbortController());
    try {
      answer.end(await this.#receive(messages, answer));
    } catch (error) {
      const wasStopped = error.name === "AbortError";
      const message = error instanceof ServerError ? error.message : "The server does not answer.";
      answer.end(wasStopped ? "Stopped" : message, !wasStopped);
      if (!answer.content && !answer.reasoning && messages === this.#messages) {
        // A question that got nothing goes back to be edited, or it would fail every later turn.
        messages.pop();
        question.remove();
        answer.root.remove();
        this.#setDraft([text, byId("draft").value].filter(Boolean).join("\n"));
        this.#setImages([...images, ...this.#images]);
        say(byId("composer-error"), wasStopped ? "" : message);
        return;
      }
    } finally {
      this.#setStopper(null);
    }
    const reasoning = answer.reasoning ? { reasoning_content: answer.reasoning } : {};
    messages.push({ role: "assistant", content: answer.content, ...reasoning });
  }

  /** Streams an answer into its view, and returns the note that goes under it. */
  async #receive(messages, answer) {
    const model = byId("models").value;
    const body = { model, messages, stream: true, stream_options: { include_usage: true } };
    const start = performance.now();
    const notes = byId("models").hidden ? [] : [model];
    for await (const chunk of chunksOf(await call("v1/chat/completions", body, this.#stopper.signal))) {
      const [choice] = chunk.choices;
      if (choice) answer.add(choice.delta);
      if (choice?.finish_reason === "length") notes.push("Cut off at the limit");
      if (!chunk.usage) continue;
      const { prompt_tokens: read, completion_tokens: written } = chunk.usage;
      const cached = chunk.usage.prompt_tokens_details.cached_tokens;
      const seconds = (performance.now() - start) / 1000;
      notes.push(`${formatCount(written)} tokens in ${formatRate(seconds)} s`);
      notes.push(`prompt ${formatCount(read)} (${formatCount(cached)} cached)`);
    }
    return notes.join(" · ");
  }

  async #attach(files) {
    say(byId("composer-error"), "");
    for (const file of files) {
      try {
        if (!file.type.startsWith("image/")) throw new Error("it is not an image");
        if (file.size > MOST_IMAGE_BYTES) throw new Error(`it is over ${formatSize(MOST_IMAGE_BYTES)}`);
        const url = await readAsDataUrl(file);
        this.#setImages([...this.#images, url]);
      } catch (error) {
        say(byId("composer-error"), `${file.name} was not attached: ${error.message}`);
      }
    }
  }

  #setImages(images) {
    this.#images = images;
    const buttons = images.map((url, index) => {
      const button = element("button", "", thumbnail(url));
      const onclick = () => this.#setImages(images.toSpliced(index, 1));
      return Object.assign(button, { type: "button", title: "Remove this image", onclick });
    });
    byId("attachments").replaceChildren(...buttons);
  }

  #setDraft(text) {
    const draft = byId("draft");
    if (draft.value !== text) draft.value = text;
    draft.style.height = "auto";
    if (text) draft.style.height = `${draft.scrollHeight}px`;
  }

  #setStopper(stopper) {
    this.#stopper = stopper;
    byId("stop").hidden = !stopper;
    byId("send").hidden = Boolean(stopper);
  }
}
