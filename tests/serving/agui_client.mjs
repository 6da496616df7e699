// The official client, driven by lines of JSON. `runAgent` passes every event through the client's verifier.
import { createInterface } from "node:readline";
import { createRequire } from "node:module";

const [client, url, token, threadId] = process.argv.slice(2);
const { HttpAgent } = createRequire(import.meta.url)(client);
const agent = new HttpAgent({ url, threadId, headers: { Authorization: `Bearer ${token}` } });
const say = (value) => console.log(JSON.stringify(value));

for await (const line of createInterface({ input: process.stdin })) {
  const { messages, add, resume, forget } = JSON.parse(line);
  if (messages) agent.setMessages(messages);
  if (add) agent.addMessage(add);
  if (forget) agent.pendingInterrupts = [];
  let thrown = null;
  await agent
    .runAgent(resume ? { resume } : {}, { onEvent: ({ event }) => say({ event }) })
    .catch((error) => (thrown = String(error)));
  say({ thrown, messages: agent.messages });
}
