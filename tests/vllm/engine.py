"""vLLM's own configuration, worker, loader, layers and compiler, around a small runner for the CPU."""

import collections
import dataclasses
import tempfile
from unittest import mock

import torch

from tests.vllm import pretend_hopper, stand_ins  # noqa: F401

# isort: split
from vllm import distributed, ir
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.model_executor.models import registry
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata
from vllm.v1.worker import gpu_worker

from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.traits import ChainedOp
from fused_vendor.integrations import vllm as plugin
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.planning import rewrites_of
from tests.vllm import checkpoints

PAGE, PAGES = 16, 8
PROMPTS = checkpoints.prompts(40, 21)
TABLE = torch.tensor([[5, 2, 7], [3, 6, 0]], dtype=torch.int32)
# The tokens of each prompt in each step, and of padding: a prefill, a chunk beside a decode, and one token.
STEPS = (((19, 20), 0), ((20, 1), 3), ((1, 0), 0))
# vLLM's default, but that each piece of the graph runs as it is. Inductor takes many seconds on a CPU.
TRACED = {"mode": 3, "backend": "eager", "ir_enable_torch_wrap": True}
EAGER = {"mode": 0}

registry._run_in_subprocess = lambda function: function()  # a new process would import everything again
plugin.register()


def configure(folder, *, flag=True, compilation=TRACED, **options):
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "attention_backend": "FLASH_ATTN",
        "additional_config": {"fused_vendor": True} if flag else {},
        "compilation_config": {"cudagraph_mode": "NONE", "custom_ops": ["none", "-quant_fp8"], **compilation},
        "ir_op_priority": {name: ["native"] for name in ("rms_norm", "fused_add_rms_norm")},
    }
    return EngineArgs(model=str(folder), **defaults | options).create_engine_config()


def join(config, rank=0, store=None):
    """One set of groups serves every engine, so it includes the experts'."""
    if not torch.distributed.is_initialized():
        size, store = config.parallel_config.tensor_parallel_size, store or f"{tempfile.mkdtemp()}/store"
        with set_current_vllm_config(config), mock.patch.object(type(config.model_config), "is_moe", True):
            distributed.init_distributed_environment(size, rank, f"file://{store}", rank, "gloo")
            distributed.initialize_model_parallel(size)


def _load(worker):
    with set_current_vllm_config(worker.vllm_config):
        model = get_model(vllm_config=worker.vllm_config)
    worker.model_runner = mock.Mock(get_model=lambda: model)


class Engine:
    def __init__(self, folder, *, rank=0, store=None, is_hopper=True, **options):
        self.config = config = configure(folder, **options)
        join(config, rank, store)
        rotary_embedding._ROPE_DICT.clear()
        with (
            set_current_vllm_config(config),
            mock.patch.object(gpu_worker.Worker, "_validate_triton", create=True),
        ):
            self.worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)(config, rank, rank, "")
        self.worker.device = torch.device("cpu")
        for op in ir.op.IrOp.registry.values():
            op.set_default(["native"])
        on_hopper = mock.patch(f"{plugin.__name__}.worker.why_not_device", return_value=None)
        with (
            mock.patch.object(gpu_worker.Worker, "load_model", _load),
            on_hopper if is_hopper else mock.MagicMock(),
        ):
            self.worker.load_model()
        self.model = self.worker.get_model()
        named = config.compilation_config.static_forward_context
        self.layers = [each for each in named.values() if isinstance(each, Attention)]
        for layer in self.layers:  # NaN, so that a key that was never written shows
            shape = (PAGES, PAGE, layer.num_kv_heads, 2 * layer.head_size)
            layer.kv_cache = torch.full(shape, torch.nan, dtype=config.model_config.dtype).transpose(1, 2)
            if target := layer.kv_sharing_target_layer_name:
                layer.kv_cache = named[target].kv_cache
        self.calls = collections.Counter()

    def _described(self, layer, batch):
        """Some layers describe the batch in their own way: chunked attention makes each chunk a sequence."""
        if (backend := layer.get_attn_backend()) is FlashAttentionBackend:
            return batch
        shared = ("query_start_loc", "seq_lens", "num_actual_tokens", "max_query_len", "slot_mapping")
        common = CommonAttentionMetadata(
            **{name: getattr(batch, name) for name in shared},
            query_start_loc_cpu=batch.query_start_loc,
            num_reqs=len(TABLE),
            max_seq_len=int(batch.seq_lens.max()),
            block_table_tensor=TABLE,
        )
        is_old = hasattr(layer, "get_kv_cache_spec")  # 0.36 gives it inside a config
        spec = layer.get_kv_cache_spec(self.config) if is_old else layer.get_kv_cache_config(self.config).spec
        spec = dataclasses.replace(spec, block_size=PAGE)
        builder = backend.get_builder_cls()(spec, [layer.layer_name], self.config, self.worker.device)
        return builder.build(0, common, fast_build=True)

    def _step(self, done, counts, padding):
        spans = [torch.arange(start, start + count) for start, count in zip(done, counts, strict=True)]
        tokens = torch.cat(
            [*[each[span] for each, span in zip(PROMPTS, spans, strict=True)], torch.zeros(padding).long()]
        )
        positions = torch.cat([*spans, torch.zeros(padding).long()])
        slots = [pages[span // PAGE] * PAGE + span % PAGE for pages, span in zip(TABLE, spans, strict=True)]
        slots = torch.cat([*slots, torch.full((padding,), -1)])
        fields = [
            each for each in dataclasses.fields(FlashAttentionMetadata) if each.default is dataclasses.MISSING
        ]
        batch = dict.fromkeys(each.name for each in fields) | {
            "num_actual_tokens": sum(counts),
            "max_query_len": max(counts),
            "query_start_loc": torch.tensor([0, *counts]).cumsum(0).int(),
            "seq_lens": (torch.tensor(done) + torch.tensor(counts)).int(),
            "block_table": TABLE,
            "slot_mapping": slots,
        }
        batch = FlashAttentionMetadata(**batch)
        batches = {each.layer_name: self._described(each, batch) for each in self.layers}
        with set_forward_context(
            batches,
            self.config,
            len(tokens),
            slot_mapping=dict.fromkeys(batches, slots),
            is_padding=slots < 0,
        ):
            hidden = self.model(input_ids=tokens.int(), positions=positions)
        return self.model.compute_logits(hidden[: sum(counts)]).float().log_softmax(-1).split(counts)

    @torch.inference_mode()
    def log_probabilities(self):
        """Of both prompts. `calls` then counts our ops' calls in the last step."""
        done, parts, run = [0, 0], [], plan_cache.run

        def counted(op, tensors, options, *others):
            if op.name != "paged_attention":
                problem = op.describe(KNOWN_GPUS["sm_90"], tensors, options)
                stages = op.stages(problem) if isinstance(op, ChainedOp) else [(op, problem)]
                declines = [each.implementation("native").decline(own) for each, own in stages]
                assert not any(declines), "no kernel would take this call"
                assert not rewrites_of(op, tensors, options), "an operand would be copied"
            given = dict(zip(op.tensor_names, tensors, strict=True))
            extras = [name for name in ("residual", "q_norm", "cos") if given.get(name) is not None]
            self.calls[" + ".join([op.name.lstrip("_"), *extras])] += 1
            return run(op, tensors, options, *others)

        with (
            mock.patch.object(plan_cache, "run", counted),
            mock.patch("fused_vendor.runtime.dispatch._run_plan", counted),
        ):
            for counts, padding in STEPS:
                self.calls.clear()
                parts.append(self._step(done, counts, padding))
                done = [start + count for start, count in zip(done, counts, strict=True)]
        return torch.cat([torch.cat(each) for each in zip(*parts, strict=True)])

    def warm_up(self):
        with mock.patch.object(gpu_worker.Worker, "compile_or_warm_up_model"):
            self.worker.compile_or_warm_up_model()

    def reload(self, folder, is_direct=False):
        """From 0.36 on, vLLM can also load straight into the old tensors."""
        self.config.model_config.model = str(folder)
        weights = get_model_loader(self.config.load_config).get_all_weights(
            self.config.model_config, self.model
        )
        with set_current_vllm_config(self.config):
            if is_direct and (direct := getattr(reload, "direct", None)):
                direct.begin_direct_reload(self.model)
                self.model.load_weights(weights)
                return direct.finish_direct_reload(self.model, self.config.model_config, torch.device("cpu"))
            reload.initialize_layerwise_reload(self.model)
            self.model.load_weights(weights)
            reload.finalize_layerwise_reload(self.model, self.config.model_config)


def cache_key(config):
    return config.compute_hash() if hasattr(config, "compute_hash") else repr(config.compile_factors())


def error_of(result, reference_model):
    expected = torch.cat([checkpoints.log_probabilities(reference_model, each) for each in PROMPTS])
    return (result - expected).square().mean().sqrt().item()
