"""The parts of a step of `offload finetune`: its size, its batches, its loss and its order."""
