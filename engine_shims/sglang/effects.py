"""What each of SGLang's settings and environment variables does to the KV.

One that is missing here counts whenever it is off its default, and fails a test.
"""

from ucmd.engine_shims.common.effects import Effect, Effects

SETTINGS = Effects(
    {
        Effect.NONE: {
            "": "device.* disagg.* exec.offload.* observability.* schedule.* serving.* spec.*",
            # SGLang's hashes cover what comes out of the processing of media.
            "mm.": "*",
            "memory.": """
                _radix_* disable_radix_cache enable_flexkv enable_hierarchical_cache
                enable_linker_mla_dedup enable_lmcache enable_session_radix_cache
                enable_unified_cache_external_linker flexkv_config_file hicache_*
                lmcache_config_file radix_* unified_cache_external_linker_*
            """,
            "parallel.": """
                dcp_comm_backend dcp_replicate_q_proj dist_* dp_size elastic_ep_initial_size
                enable_dp_lm_head enable_p2p_check enable_tp_lm_head_all_to_all ep_join_rank_offset
                gated_launch_port lm_head_vp_size load_balance_method max_ep_size nccl_port nnodes
                node_rank pp_async_batch_depth pp_max_micro_batch_size
            """,
            "model.": """
                checkpoint_engine_wait_weights_before_ready custom_weight_loader
                delete_ckpt_after_loading disable_normalize_embedding engine_info_bootstrap_port
                inkling2_tool_call_author_name_mode model_checksum modelexpress_config
                modelopt_checkpoint_save_path modelopt_export_path remote_instance_*
                startup_weight_load_mode weight_cache_* weight_loader_*
            """,
            "model.model_loader_extra_config.": """
                concurrency distributed enable_multithread_load memory_limit num_threads
            """,
            "lora.": """
                device_lora_eviction_policy enable_lora enable_lora_overlap_loading
                lora_drain_wait_threshold lora_strict_loading max_device_loras max_host_loras
                max_lora_rank
            """,
            "exec.features.": """
                aux_hidden_state_capture enable_*weights_cpu_backup enable_custom_logit_processor
                enable_fp32_lm_head enable_memory_saver enable_prefill_weight_versions
                enable_return_* enable_watermark return_* sampling_mask_max_tokens watermark_*
            """,
            "exec.kernel.": "grammar_backend sampling_backend",
            "exec.mamba.": """
                decode_state_free_radix_default disable_mamba_decode_tracking
                hybrid_cache_checkpoints_level mamba_max_states_per_path mamba_radix_cache_strategy
                mamba_track_interval uses_mamba_radix_cache
            """,
            # Sizes that follow from the batch limits, and paths.
            "exec.graph.": """
                cuda_graph_*max_* cuda_graph_bs_* cuda_graph_config cuda_graph_persistence*
                enable_cudagraph_gc torch_compile_max_bs
            """,
            "exec.comm.": "enable_layerwise_nvtx_marker pre_warm_nccl",
            "exec.moe.": """
                _moe_* elastic_ep_r* elastic_ep_scale_timeout enable_elastic_expert_backup
                ep_join_mode expert_balancedness_report_mode expert_distribution_* kt_cpuinfer
                kt_threadpool_count mooncake_ib_device paged_experts_*
            """,
        },
        Effect.COVERED: {
            # By the layout, the facts that every namespace has, the fingerprints of the files, or a
            # private namespace.
            "": "device.device schedule.page_size",
            "mm.": "image_processor_backend mm_process_config",
            "model.": """
                context_length decrypted_* download_dir dtype json_model_override_args
                kv_cache_dtype load_format model_config_parser model_impl model_path modelopt_quant
                quantization revision rl_quant_profile training_free_loop trust_remote_code
            """,
            "lora.": "experts_shared_outer_loras lora_paths lora_target_modules",
            "parallel.": "enable_dp_attention_local_control_broadcast",
            "exec.deterministic.": "enable_deterministic_inference rl_on_policy_target",
            "exec.kernel.": """
                attention_backend decode_attention_backend enable_precise_embedding_interpolation
                prefill_attention_backend
            """,
            "exec.mamba.": """
                linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend
                mamba_backend mamba_ssm_dtype
            """,
        },
        Effect.ROUNDING: {
            "": "exec.graph.* exec.overlap.* schedule.disable_chunked_prefix_cache",
            "mm.": "mm_attention_backend mm_enable_dp_encoder",
            "parallel.": """
                *dwdp_size attn_dp_size disable_attn_tp_gather enable_attn_tp_input_scattered
                enable_dense_mlp_attn_tp enable_layernorm_sp enable_megamoe_for_layernorm_sp
                enable_shared_experts_attn_tp ep_size layernorm_sp_min_tokens moe_dense_tp_size
                moe_dp_size pp_size shared_experts_tp_size tp_size
            """,
            "lora.": "lora_backend lora_use_virtual_experts max_lora_chunk_size",
            "exec.kernel.": """
                bf16_gemm_backend disable_flashinfer_autotune dsa_* dsv4_* enable_amd_monokernel
                enable_dsa_fused_indexer enable_flashmla_prefill_token_packing
                enable_fused_qk_norm_rope enable_lean_attention enable_nvidia_megakernel
                flashinfer_autotune_skip_ops flashinfer_mla_disable_ragged triton_attention_*
            """,
            "exec.mamba.": """
                enable_mamba_cache_stochastic_rounding linear_attn_verify_backend
                mamba_cache_philox_rounds
            """,
            "exec.comm.": """
                *allreduce_fusion* boundary_reduction disable_custom_all_reduce enable_mscclpp
                enable_nccl_nvls enable_scattered_sconv enable_symm_mem enable_torch_symm_mem
            """,
            "exec.moe.": """
                *_shared_experts_fusion deepep_config deepep_mode deepep_v2_mode
                disable_flashinfer_cutlass_moe_fp4_allgather elastic_ep_backend enable_eplb
                enable_fused_moe_sum_all_reduce enable_paged_experts enable_waterfill
                ep_num_redundant_experts eplb_* fuseep_mode init_expert_location
            """,
        },
        Effect.CHANGES: {
            "": """
                exec.comm.enable_quant_communications exec.dllm.* mm.enable_mm_global_cache
                spec.speculative_algorithm
            """,
            "observability.": "debug_tensor_dump_input_file forward_hooks",
            "memory.": """
                enable_hi_engram enable_hisparse enable_page_major_kv_layout enable_unified_memory
                hi_engram_config hisparse_config
            """,
            "parallel.": """
                attn_cp_size cp_* dcp_size enable_cp_* enable_dsa_cache_layer_split
                enable_kv_cache_sharding enable_prefill_cp
            """,
            "model.": """
                indexer_kv_cache_dtype inkling2_loop_* is_embedding model_loader_extra_config
                qsa_indexer_dtype quantize_and_serve
            """,
            "exec.features.": "enable_*_swa_bounded_replay enable_mis enable_tf32_matmul",
            # Some of these kernels quantise activations that others leave alone.
            "exec.kernel.": """
                enable_*fp4_indexer enable_flashindexer fp4_gemm_runner_backend
                fp8_gemm_runner_backend prefill_kv_cache_dequant_dtype
            """,
            "exec.moe.": """
                deepep_dispatcher_output_dtype enable_w4a4_mxfp4_megamoe ep_dispatch_algorithm
                flashinfer_a2a_dispatch_type flashinfer_mxfp4_moe_precision
                kt_max_deferred_experts_per_token kt_method kt_num_gpu_experts moe_a2a_backend
                moe_ascend_ops_config moe_runner_backend
            """,
            "exec.mamba.": """
                enable_int8_mamba_checkpoint enable_linear_replayssm* int8_mamba_ckpt_size
                linear_replayssm_cache_len
            """,
        },
        Effect.FILE: {
            "": """
                exec.moe.kt_weight_path model.modelopt_checkpoint_restore_path
                model.quantization_param_path
            """,
        },
    }
)

VARIABLES = Effects(
    {
        Effect.NONE: {
            "": """
                ASCEND_NPU_PHY_ID DISABLE_OPENAPI_DOC ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE
                EXA_API_KEY HF_HUB_DISABLE_XET MOONCAKE_*
            """,
            # Logs, checks, paths and addresses; the API server and the sampler; scheduling, memory
            # and the transport of bytes; speculation, which leaves the target's KV as it is.
            "SGLANG_": """
                *_CACHE_DIR *_DEBUG *_DEBUG_LOG *_MAX_DISPATCH_TOKENS_PER_RANK *_PORT
                *_REASONING_EFFORT *_TIMEOUT *_WORKERS ADMIN_API_KEY
                AITER_HONOR_EXPLICIT_MEM_FRACTION AUTO_NUMA_BIND BACKUP_PORT_BASE
                BATCH_TOKENIZER_OUTPUTS BLOCK_NONZERO_RANK_CHILDREN CACHE_DIR
                CACHE_HIT_RATE_WINDOW_SECONDS CHECK_KV_PAGE_INVARIANTS
                CLIP_MAX_NEW_TOKENS_ESTIMATION COMPACTION_* CRASH_ON_* CUDA_COREDUMP*
                DEBUG_MEMORY_POOL DEBUG_POISON_POOL DEBUG_SYMM_MEM DECODE_PROJECTION_HEADROOM
                DECODE_STATE_FREE_RADIX DEEPGEMM_MASKED_MEMORY_BUDGET_FRACTION DEEPGEMM_SANITY_CHECK
                DEFAULT_THINKING DETECT_SLOW_RANK DETOKENIZER_MAX_STATES DFLASH_* DG_USE_NVRTC
                DIAG_* DIFFUSION_* DISABLE_AITER_GREEDY_SAMPLE DISABLE_DFLASH*
                DISABLE_DRAFT_EXTEND_CUDA_GRAPH DISABLE_HISPARSE_PREFETCH DISABLE_LAZY_COMPACTION
                DISABLE_OVERLAP_AFTER_PREFILL DISABLE_THP DISAGG* DISTRIBUTED_INIT_METHOD_OVERRIDE
                DP_RANK DSA_KPOOL_DEBUG_BOUNDS DSA_MQA_LOGITS_FREE_MEM_FRACTION DSPARK_* DUMP_*
                DYNAMIC_CHUNKING_SMOOTH_FACTOR EAGER_INPUT_NO_COPY EMBEDDINGS_SPARSE_HEAD
                EMBEDDING_POOL_SIZE_MB EMPTY_CACHE_INTERVAL ENCODER_* EPLB_* EXA_*
                EXPERT_CACHE_VRAM_MIB EXPERT_DISTRIBUTION_RECORDER_DIR EXPERT_LOCATION_UPDATER_*
                EXPERT_PACK_STATS_PATH EXPERT_STAGE_SLOTS EXPOSE_OWN_ENV_VARS
                EXTERNAL_MM_PROCESSOR_PACKAGE FAILED_SESSION_* FLASHINFER_WORKSPACE_SIZE
                FORCE_COARSE_WAR_BARRIER FORCE_CONFIDENTIAL_COMPUTE FORCE_CPU_IMAGE_PREPROCESSING
                FORCE_MM_KV_NAMESPACE FORCE_PYTHON_MM_PROCESSOR FORCE_SHUTDOWN FORCE_STREAM_INTERVAL
                FORWARD_UNKNOWN_TOOLS GATED_TRANSFER_WATCHDOG_MS GRAMMAR_* GRAPH_BATCH_CAPTURE
                HF_CACHE_READ_ONLY HICACHE_* HIP_VMM_HANDLE_TYPE HOST_IP HTTP_SERVER_APP_PATH
                HUGEPAGE_* IMAGE_MAX_PIXELS INIT_NEW_TOKEN_RATIO INKLING_RS_MM_PREPROCESS
                INVARIANT_CHECK IN_DEEPGEMM_PRECOMPILE_STAGE IS_FIRST_RANK_ON_NODE IS_IN_CI* JIT_*
                KILLPG_ON_SCHEDULER_EXCEPTION KV_CANARY_* LAZY_COMPACTION_* LILICORR_*
                LOAD_SNAPSHOT_USE_ZMQ LOCAL_IP_NIC LOGGING_CONFIG_PATH LOGPROB_CHUNK_SIZE LOG_*
                MAMBA_DEBUG_ASSERTS MAX_BATCH_REQS_PER_HTTP_REQ MAX_NEW_TOKENS_LIMIT
                MAX_THINK_TOKENS MEMORY_SAVER_CUDA_GRAPH MEM_PROFILE_MAX_ENTRIES
                MIN_NEW_TOKEN_RATIO_FACTOR MLA_DEDUP_CHUNK_TOKENS MM_*
                MOE_COPY_WEIGHT_VIEWS_BEFORE_H2D MOONCAKE_* MORI_* NATIVE_MOVE_KV_CACHE NCCL_*
                NEW_TOKEN_RATIO_DECAY_STEPS NIXL_* NSYS_PROFILING NUMA_BIND_V2 OLLAMA_*
                ONE_VISIBLE_DEVICE_PER_PROCESS OTLP_* PARALLEL_PROMPT_ENCODE* PATCH_TOKENIZER PLB_*
                PORT PP_* PREFETCH_BLOCK_SIZE_MB PREFILL_DELAYER_* PREFILL_TILE_BUDGET* PROFILE_*
                PYSPY_DUMP_BEFORE_CRASH QWEN4_PLE_FILE_* RADIX_FORCE_MISS RAGGED_VERIFY_MODE
                RAY_BUNDLE_INDICES RECORD_STEP_TIME RESIZE_RESAMPLE RETRACT_DECODE_STEPS
                RETURN_ORIGINAL_LOGPROB RINGBUFFER_WARNING_INTERVAL
                ROCM_KEEP_INHERITED_ROCPROFILER_REGISTER ROCM_RUNTIME_RESERVE_GB ROLE_NAMESPACES*
                ROPE_CACHE_ALIGN ROPE_CACHE_SAFETY_MARGIN RUN_ID RUST_* SANITIZE_NAN_LOGITS
                SCHEDULER_* SET_CPU_AFFINITY SIMULATE_ACC_* SKIP_P2P_CHECK
                SKIP_SGL_KERNEL_VERSION_CHECK SORT_WEIGHT_FILES SPEC_* STAGING_USE_TORCH
                SWA_EVICTION_INTERVAL SYMM_MEM_PREALLOC_GB_SIZE SYNC_TOKEN_IDS_ACROSS_TP
                TENT_CONFIG_OVERRIDE TEST_* TIMEOUT_KEEP_ALIVE TOOL_STRICT_LEVEL TORCH_PROFILER_DIR
                TRACE_* TRITON_LOAD_WARNING_THRESHOLD_GB TRITON_SLOW_COMPILE_THRESHOLD_SECS
                TRTLLM_MLA_WORKSPACE_MB UNIBOOST_* UNIFIED_RADIX_TREE_CORE_BACKEND UOCR_*
                USAGE_HEADER_PREFIX VALIDATE_MAMBA_REPLAY_STATE_INDICES VLM_*
                WAITING_PREFIX_REFRESH_BOOTSTRAP_MAX WARMUP_BF16_GEMM_MAX_M WEIGHT_CACHE_* ZBAL_*
                ZMQ_*
            """,
            "SGLANG_ENABLE_": """
                *_CHECK *_CHECK_DURING_* ASYNC_ASSERT COLOCATED_BATCH_GEN CUDA_GRAPH_CAPTURE_TRACE
                CUDA_GRAPH_DEDUP DFLASH_DRAFT_KV_RING DISAGG_* DP_SPEC_PREFILL_COORDINATION
                EAGLE_POST_VERIFY_CUDA_GRAPH ELASTIC_SCALE_REBALANCE EXPERIMENTAL_RUST_AUDIO
                EXTERNAL_ENCODER_HANDOFF FAILED_SESSION_PROBE FAST_INPUT_LOGPROBS GRAPH_POOL_*
                HEALTH_ENDPOINT_GENERATION HICACHE_SWA_TAIL_ONLY_BACKUP LILICORR_SAMPLING
                LOGPROB_CHUNK METRICS_* MLP_SYNC_METADATA_FILL MTP_BOUNDARY_KV_FIX NIXL_KV_PACKING
                NVTX_* OVERLAP_PLAN_STREAM POST_CAPTURE_KV_SIZING PP_* PREFILL_WAR_READ_DONE
                RANK_CONSENSUS_CHECKER REQUEST_* RESPONSE_TEMPLATE_TURN_GRAMMAR SINGLE_CG_DRAFT
                TORCH_INFERENCE_MODE UOCR_* WAITING_PREFIX_REFRESH WAR_BARRIER WEIGHT_LOADER_V2
                WEIGHT_PAGE_CACHE_PREFETCH
            """,
            "SGLANG_USE_": """
                BEAM_FAST_VOCAB_SELECTION CUSTOM_TRITON_KERNEL_CACHE IPC_POOL_HANDLE_CACHE
                MESSAGE_QUEUE_BROADCASTER PICKLE_IPC
            """,
            "SGLANG_OPT_": """
                DFLASH_* FREEZE_ENV_READS MAMBA_* RELEASE_PREFILL_SWA SCHEDULER_* SPEC_*
                UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS
            """,
        },
        Effect.COVERED: {
            "SGLANG_": """
                ALLOW_OVERWRITE_LONGER_CONTEXT_LEN ENABLE_DETERMINISTIC_INFERENCE MAMBA_CONV_DTYPE
                MAMBA_SSM_DTYPE PLUGINS USE_CPU_ENGINE USE_HND_KVCACHE USE_MODELSCOPE
            """,
        },
        Effect.ROUNDING: {
            "": "IS_H200 USE_ROCM_AITER_ROPE_BACKEND USE_TRITON_W8A8_FP8_KERNEL",
            "SGLANG_": """
                *ALT_STREAM *CUSTOM_ALL_REDUCE_V2* *_CONFIG_DIR *_SPLIT_TILE_SIZE AITER_MLA_PERSIST
                BATCH_INVARIANT_OPS_* BEAM_* BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO
                CHUNKED_PREFIX_CACHE_THRESHOLD CI_DISABLE_MOE_FUSED_FUNC CPU_GRAPH_COMPILE_BACKEND
                CPU_OMP_THREADS_BIND DCP_PUSH_COMBINE_MAX_ROWS DEEPEP_LL_COMBINE_SEND_NUM_SMS
                DEEPEP_V2_* DEEPGEMM_PDL DEEPGEMM_STANDARD_LAYOUT DEEP_SELECT_MULTIWAVE
                DETERMINISTIC_NCCL_NCHANNELS DISABLE_DSA_INDEXER_FUSION DISABLE_FUSED_*
                DISABLE_GFX115_KERNELS DISABLE_KDA_PREFILL_GRAPH_EXTEND DISABLE_LEAN_ATTENTION
                DISABLE_SILU_FP4_QUANT_FUSION DISABLE_STATIC_WATERFILL DP_SHARED_EXPERT_LOCAL
                DP_USE_* DSA_FUSE_TOPK DSA_TOPK_* FLASHINFER_AUTOTUNE_*
                FLASHINFER_MOE_FUSED_FINALIZE FLASHINFER_USE_* FORCE_FUSED_OP_BACKEND
                FORCE_LEAN_GRID_CU_MULT FP8_PAGED_MQA_LOGITS_TORCH FUSED_* GDN_* GEMMA4_AR_FUSION*
                GEMMA_OUT_OF_PLACE_POSITION_MUTATION IS_FLASHINFER_AVAILABLE K3_*
                KDA_PREFILL_GRAPH_MAX_SEQS KIMI_K3_VIT_* MAX_KV_CHUNK_CAPACITY MLA_DECODE_TUNE
                MLA_HCA_KV_SPLITS MOE_DEFERRED_FINALIZE_MAX_TOKENS MOE_PADDING
                MUSE_SPARK_HOPPER_KERNELS NVIDIA_MEGAKERNEL_SLOTS PCIE_IPC_MAX_NUMEL
                QK_RMSNORM_TORCH QWEN35_PACKED_IN_PROJ ROCM_FUSED_DECODE_MLA
                ROCM_QUICK_ALL_REDUCE_JIT ROCM_USE_MULTI_STREAM ROPE_CACHE_FP32 SAIL_DEEPGEMM_DENSE
                SAIL_DEEPGEMM_MOE SHARED_EXPERT_TP1 SM120_FLASHMLA_BACKEND TOPK_V2_MODE
                TORCH_COMPILE_MODE TORCH_DYNAMIC_SHAPE TRITON_COMPACT_EXTEND_ATTENTION
                TRITON_DECODE_ATTN_STATIC_KV_SPLITS TRTLLM_MHA_* TRTLLM_MOE_PDL_MAX_TOKENS VIT_*
            """,
            "SGLANG_ENABLE_": """
                *_FUSION BEAM_* DCP_PUSH_COMBINE DETERMINISTIC_FLASHINFER_BI_KERNELS
                DSA_DCP_FUSED_TOPK EMBED_REPLICATION FLUX3_PRIMS_TS_AUTOTUNE GDN_* JIT_DEEPGEMM
                KV_SHARD_ZERO_SM_GATHER LORA_* METADATA_GLUE_GRAPH MOE_DEFERRED_FINALIZE NV_MEGA_*
                PCG_DSV2_DUAL_STREAM PCIE_IPC_ALLREDUCE PREFILL_GRAPH_IDLE_RANK_EAGER
                QWEN_DEEPEP_SHARED_OVERLAP ROCM_K3_ROW_SHARDED_* TORCH_COMPILE
            """,
            "SGLANG_USE_": """
                1STAGE_ALLREDUCE AG_AFTER_QLORA AITER AITER_AG AITER_AR AITER_MOE_GU_ITLV
                AITER_UNIFIED_ATTN ATTN_TP_NGRAM CUSTOM_ROUTER_SUM FUSED_PARALLEL_QKNORM HIP_K3_*
                QUACK_SWIGLU_GEMM ROCM700A SGL_FA3_KERNEL TLX_*
            """,
            "SGLANG_OPT_": """
                DEEPGEMM_HC_PRENORM FLASHMLA_SPARSE_PREFILL USE_MULTI_STREAM_OVERLAP USE_TILELANG_*
                USE_TOPK_V2
            """,
        },
        Effect.CHANGES: {
            "": "DEEP_NORMAL_MODE_USE_INT8_QUANT FLASHINFER_NVFP4_*",
            # Lower precisions, other code, and the switches of single models and devices.
            "SGLANG_": """
                AITER_* AMD_FLYDSL_* CPU_QUANTIZATION DEBUG_* DEEPEP_BF16_DISPATCH
                DISABLED_MODEL_ARCHS DISABLE_AITER_FUSED_FP8_DSA_INDEXER DISABLE_GFX1250_FP8_GEMM
                DISABLE_M3_FP8_ATTN_GEMM DISABLE_MSA DSA_HIP_DISABLE_PRESHUFFLE
                DSA_INDEXER_BF16_LOGITS DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD DSV4_*
                EXPERIMENTAL_* EXTERNAL_MM_MODEL_ARCH EXTERNAL_MODEL_PACKAGE
                FLASHINFER_CUTEDSL_NVFP4_W4A16 FLASHINFER_MEGAMOE_*
                FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION FORCE_FP8_MARLIN FORCE_MXFP8_*
                FP4_IGNORED_LAYERS FP8_IGNORED_LAYERS GFX* GLM_NEXTN_MOE_PTPC HACK_FLASHMLA_BACKEND
                HIP_* HUMMING_* INT4_WEIGHT KV_CANARY_PERTURB_* M3_* MINICPM_* MINIMAX_* MLX_*
                MOE_NVFP4_DISPATCH MOONCAKE_EP_BF16_DISPATCH MORI_COMBINE_DTYPE MORI_DISPATCH_DTYPE
                MORI_MOE_MAX_INPUT_TOKENS MORI_NO_PAD_MASK MUSA_* MXFP4_USE_OFFICIAL_SHUFFLE
                NIXL_EP_BF16_DISPATCH NPU_* NVFP4_* OPT_* PLATFORM QSA_* QUANT_ALLOW_DOWNCASTING
                ROCM_* SAIL_* SIMULATE_*_EXPERTS SKIP_SOFTMAX_* TRITON_FP8_PREFILL_ATTN
            """,
            "SGLANG_ENABLE_": """
                DP_GATHER_FP8 DSA_Q8KV8_* FP8_* FUSED_KDA_OUTPUT_QUANT
                MINIMAX_M3_AMD_QUICK_REDUCE_INT4
            """,
            "SGLANG_USE_": """
                AITER_FP8_PER_TOKEN CUDA_MXFP4_DECODE_MOE DEEPGEMM_BMM FIA_NZ MLA_ABSORB_BF16 MLX
                SAGE_ATTENTION_IMPL
            """,
        },
        Effect.FILE: {
            "SGLANG_": "EXPERT_PACK_PATH",
        },
    }
)
