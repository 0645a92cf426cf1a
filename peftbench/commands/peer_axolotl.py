"""Axolotl's kernels on a transformers + peft model, through its plugins' hooks and its patches.

Like peer_worker.py, it runs without peftbench. It leaves out Axolotl's loader and trainer, and with them its telemetry.
"""

import importlib
import importlib.util
from typing import Any

LORA_KERNELS = {"apply_qkv": "lora_qkv_kernel", "apply_o": "lora_o_kernel", "forward": "lora_mlp_kernel"}  # By method.
LIGER_KERNELS = ("liger_rope", "liger_rms_norm", "liger_fused_linear_cross_entropy")  # The MLPs are Axolotl's own.


class Patches:
    """In the order of Axolotl's loader: `before_load`, `after_load`, and then `after_lora`."""

    def __init__(self, model: str) -> None:
        from axolotl.integrations.kernels import KernelsPlugin
        from axolotl.integrations.liger import LigerPlugin
        from axolotl.utils.dict import DictDefault
        from transformers import AutoConfig

        self.settings = DictDefault(
            base_model=model,
            model_config_type=AutoConfig.from_pretrained(model).model_type,
            adapter="lora",
            use_scattermoe=True,
            **dict.fromkeys((*LORA_KERNELS.values(), *LIGER_KERNELS), True),
        )
        self.plugins = [LigerPlugin(), KernelsPlugin()]

    def before_load(self) -> None:
        for plugin in self.plugins:  # First, since the attention's patch copies the rotary function that it finds.
            plugin.pre_model_load(self.settings)
        rewritten = self.rewrite_attention()
        self.patch_norm_and_rotary()
        if not rewritten and not self.settings.fused_attn_kernel:  # Nothing would call these two.
            self.settings.lora_qkv_kernel = False
            self.settings.lora_o_kernel = False

    def rewrite_attention(self) -> bool:
        """So that it calls the projections' kernels. False for an attention that Axolotl does not know."""
        from axolotl.monkeypatch.lora_kernels import patch_self_attn_lora

        try:
            patch_self_attn_lora(self.settings)
        except ValueError:
            return False
        return True

    def patch_norm_and_rotary(self) -> None:
        """Its setting `fused_attn_kernel`, which has a module for each family that it suits."""
        family = self.settings.model_config_type.removesuffix("_text")
        package = f"axolotl.monkeypatch.models.{family}"
        if importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.fused_attn"):
            getattr(importlib.import_module(f"{package}.fused_attn"), f"patch_{family}_fused_attn")()
            self.settings.fused_attn_kernel = True

    def after_load(self, model: Any) -> None:
        if has_fused_experts(model):
            model.set_experts_implementation(self.settings.experts_implementation)
        for plugin in self.plugins:
            plugin.pre_lora_load(self.settings, model)

    def after_lora(self, model: Any) -> None:
        from axolotl.monkeypatch.lora_kernels import apply_lora_kernel_patches

        apply_lora_kernel_patches(model, self.settings)
        for plugin in self.plugins:
            plugin.post_lora_load(self.settings, model)
            plugin.post_model_load(self.settings, model)

    def kernels(self, model: Any) -> list[str]:
        """Those of Axolotl's own that this model runs, by the names of their settings."""
        found = [setting for method, setting in LORA_KERNELS.items() if has_kernel_as(model, method)]
        if self.settings.fused_attn_kernel:
            found.append("fused_attn_kernel")
        if "scattermoe" in model.get_experts_implementation().values():
            found.append("use_scattermoe")
        return found


def has_fused_experts(model: Any) -> bool:
    return any(weight.ndim == 3 and ".experts." in name for name, weight in model.named_parameters())


def has_kernel_as(model: Any, method: str) -> bool:
    homes = {getattr(vars(module).get(method), "__module__", None) for module in model.modules()}
    return "axolotl.kernels.lora" in homes
