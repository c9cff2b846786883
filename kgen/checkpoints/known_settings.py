"""The settings that each reader either acts on, or knows to leave a linear layer's values alone.

Any other is refused, since it may change what the tensors mean.
"""


def _keys(*texts: str) -> frozenset[str]:
    return frozenset(" ".join(texts).split())


_EVERY_METHOD = "quant_method dequantize kv_cache_scheme"
_GPTQMODEL = """
bits group_size desc_act sym lm_head dynamic method format checkpoint_format pack_dtype meta
activation adapter rotation
"""
# How the codes were found, by AutoGPTQ, GPTQModel, Optimum and AutoRound.
_CALIBRATION = """
act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs
damp_auto_increment damp_percent dataset enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
gptaq gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_file_base_name model_name_or_path
model_seqlen module_name_preceding_first_block mse n_samples nsamples pad_token_id provider quant_block_list
scale_dtype seqlen static_groups to_quant_block_names tokenizer train_bs true_sequential use_quant_input
"""
_KERNEL_CHOICE = """
backend disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse
use_cuda_fp16 use_exllama
"""
_GROUPED = "data_type modules_in_block_to_quantize"

GPTQ = _keys(_EVERY_METHOD, _GPTQMODEL, _CALIBRATION, _KERNEL_CHOICE, _GROUPED, "is_marlin_format")
AWQ = _keys(
    _EVERY_METHOD,
    _GPTQMODEL,
    _CALIBRATION,
    _KERNEL_CHOICE,
    _GROUPED,
    "modules_to_not_convert version zero_point",
)
FP8 = _keys(
    _EVERY_METHOD,
    _GPTQMODEL,
    "activation_scheme expert_dtype fmt ignored_layers modules_to_convert modules_to_not_convert scale_fmt",
    "weight_block_size weight_scale_method weight_scale_semantics",
)
GPTQMODEL_ACTIVATION = _keys("attention global_scales mlp mode recipe")
AUTO_ROUND = _keys(
    _EVERY_METHOD,
    _CALIBRATION,
    "act_bits act_data_type act_dynamic act_group_size act_sym bits data_type extra_config group_size",
    "model_free packing_format sym",
)
FBGEMM_FP8 = _keys(_EVERY_METHOD, "activation_scale_ub modules_to_not_convert")
GPT_OSS = _keys(_EVERY_METHOD, "modules_to_not_convert")
MODELOPT = _keys(
    _EVERY_METHOD,
    "config_groups exclude_modules group_size has_zero_point ignore pre_quant_scale producer quant_algo",
    "kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version",
    "quantized_layers",
)
W4AFP8 = _keys(
    _EVERY_METHOD,
    "activation_scheme fmt group_size ignored_layers linear_activation_scheme modules_to_not_convert",
    "moe_activation_scheme weight_block_size",
)
BITNET = _keys(
    _EVERY_METHOD, "linear_class modules_to_not_convert quantization_mode rms_norm_eps use_rms_norm"
)
BITSANDBYTES = _keys(
    _EVERY_METHOD,
    "_load_in_4bit _load_in_8bit load_in_4bit load_in_8bit",
    "bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant",
    "llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold",
)
BITSANDBYTES_STATE = _keys("blocksize dtype nested_blocksize nested_dtype nested_offset quant_type shape")
COMPRESSED_TENSORS = _keys(
    _EVERY_METHOD,
    "config_groups format global_compression_ratio ignore quantization_status run_compressed",
    "sparsity_config transform_config use_optimized_inference version",
)
COMPRESSED_GROUP = _keys("format input_activations output_activations targets weights")
COMPRESSED_ARGUMENTS = _keys(
    "actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype strategy",
    "symmetric type zp_dtype",
)
ORBITQUANT = _keys(
    _EVERY_METHOD,
    "activation_bits activation_eps activation_kernel_backend activation_norm_dtype adaln_group_size",
    "adaln_policy artifact_format_version block_size codebook codebook_dtype codebook_version fused_layout",
    "lowbit_boundary_protection lowbit_interior_protection lowbit_protected_bits lowbit_protected_blocks",
    "modules_dtype_dict modules_to_convert modules_to_not_convert modules_to_use_adaln",
    "packed_matmul_block_k packed_matmul_block_m packed_matmul_block_n packed_matmul_num_warps",
    "rotation rotation_seed row_norm_dtype runtime_mode target_policy w4a4_int8_weight_cache",
    "weight_bits weight_pack_dtype weight_row_tile_size",
)
