// Shows a model's text with its code blocks, inline code, bold text and headings. Anything else,
// HTML, links and images included, stays as it was written.

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^#{1,6} +(.*)$/;
const SPAN = /(`[^`\n]+`|\*\*[^*\s][^*\n]*\*\*)/;

function renderMarkdown(text) {
  const lines = text.split("\n");
  const blocks = [];
  let prose = [];
  const endProse = () => {
    const joined = prose.join("\n");
    if (joined.trim()) blocks.push(element("p", "", ...renderSpans(joined)));
    prose = [];
  };
  for (let at = 0; at < lines.length; at++) {
    const fence = FENCE.exec(lines[at]);
    const heading = HEADING.exec(lines[at]);
    if (fence || heading || !lines[at].trim()) endProse();
    else prose.push(lines[at]);
    if (heading) blocks.push(element("h3", "", ...renderSpans(heading[1])));
    if (!fence) continue;
    const [, indent, marks, language] = fence;
    const code = [];
    for (at++; at < lines.length && !closesFence(lines[at], marks); at++) {
      code.push(lines[at].startsWith(indent) ? lines[at].slice(indent.length) : lines[at]);
    }
    blocks.push(renderCode(language.trim(), code.join("\n")));
  }
  endProse();
  return blocks;
}

function closesFence(line, marks) {
  const trimmed = line.trim();
  return trimmed.startsWith(marks) && !trimmed.replaceAll(marks[0], "");
}

function renderSpans(text) {
  return text.split(SPAN).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part[0] === "`") return element("code", "", part.slice(1, -1));
    return element("strong", "", ...renderSpans(part.slice(2, -2)));
  });
}

function renderCode(language, code) {
  const copy = element("button", "", "Copy");
  const body = element("pre", "", element("code", "", code));
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy"), 1500);
    } catch {
      // Browsers keep the clipboard from a page that another machine serves without TLS.
      getSelection().selectAllChildren(body);
    }
  };
  return element("figure", "", element("figcaption", "", element("span", "", language), copy), body);
}
