"""Every patch of transformers, PEFT and TRL, and every use of their private names.

A patch reads its target with `private.require`, so a target that has gone is an error. It changes
an instance where it can, and otherwise a class for a while (see `patching`). Where only some
supported versions have a name, the code says so. tests/integrations checks each effect.
"""
