"""PEFT needs nothing from us. Models that release 0.1 pickled with their adapters name these classes."""

from peft.tuners import lora

MXFP4LoraLinear, MXFP4LoraModel = lora.Linear, lora.LoraModel
