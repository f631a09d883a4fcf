"""Traces a decoding step once, and replays it for each token.

The `Fuser` offers each module to a `Block`, which has a `Recorder` turn it into steps and a `Check`
compare those with the module's own code. An `Executor` then runs them, while a `Guard` holds.
The same recording serves several tokens at once, in `prompts`, in `chains` of draft tokens, and in
`packs` of several sequences.
"""
