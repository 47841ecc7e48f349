"""What each of vLLM's settings and environment variables does to the KV.

One that is missing here counts whenever it is off its default, and fails a test. The tables are
for all the supported releases together.
"""

from ucmd.engine_shims.common.effects import Effect, Effects

SETTINGS = Effects(
    {
        Effect.NONE: {
            "": """
                aux_output_config ec_events_config instance_id kv_events_config kv_transfer_config
                logging_config observability_config offload_config profiler_config reasoning_config
                shutdown_timeout structured_outputs_config watchdog_config watermark_config
            """,
            "engram_config.": "*",
            "scheduler_config.": "*",
            # A draft's KV decides only how many of its guesses the model accepts.
            "speculative_config.": "*",
            "model_config.": """
                allow_deprecated_quantization allowed_* checkpoint_prepare_on_startup convert
                enable_cumem_allocator enable_nccl_comm_suspend enable_prompt_embeds
                enable_sleep_mode enable_trace_replay generation_config hf_token io_processor_plugin
                is_submodel_config logits_processors logprobs_mode masked_token_ids max_logprobs
                override_generation_config pooler_config renderer_num_workers return_sampling_mask
                seed served_model_name skip_tokenizer_init sleep_* spec_target_max_model_len
                tokenizer* use_fp64_gumbel
            """,
            "model_config.multimodal_config.": """
                allow_missing_mm_embeddings enable_mm_embeds interleave_mm_strings
                language_model_only limit_per_prompt mm_encoder_fp8_scale_save_*
                mm_ipc_gpu_memory_gb mm_processor_cache_* mm_shm_cache_* mm_tensor_ipc
                skip_mm_profiling
            """,
            "cache_config.": """
                _block_size_resolved _extensible_kv_cache_resolved cache_hit_alignment_tokens
                enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint
                enable_prefix_caching gpu_memory_utilization kv_cache_max_concurrency
                kv_cache_memory_bytes kv_cache_size_tokens kv_offloading_* num_cpu_blocks
                num_gpu_blocks* prefix_cache_retention_interval prefix_caching_hash_algo
                simple_cpu_offload_num_blocks user_specified_*block_size
            """,
            "parallel_config.": """
                *_timeout_seconds _* assigned_physical_gpu_ids data_parallel_*
                disable_nccl_for_dp_synchronization dp_sync_interval elastic_ep_max_dp_size
                enable_batch_sharded_sampling enable_ep_weight_filter enable_fault_tolerance
                enable_shm_tensor_arena fault_tolerance_config is_moe_model master_addr master_port
                max_parallel_loading_workers nnodes node_rank numa_bind* placement_group rank ray_*
                world_size
            """,
            "load_config.": """
                device pt_load_map_location release_weight_page_cache safetensors_*
                shuffle_safetensors_files use_tqdm_on_load
            """,
            "load_config.model_loader_extra_config.": """
                concurrency distributed enable_multithread_load enable_weights_track memory_limit
                num_threads
            """,
            "lora_config.": """
                max_cpu_loras max_expert_lora_rank max_lora_cls_labels max_lora_rank max_loras
                specialize_active_lora
            """,
            # Paths, records of the run, and sizes that follow from the batch limits.
            "compilation_config.": """
                *_dir *_path *_sizes *_time *abled_custom_ops compile_cache_save_format
                compile_ranges_endpoints cudagraph_num_of_warmups encoder_cudagraph_* max_* static_*
                traced_files
            """,
            "kernel_config.": "*_warmup",
        },
        Effect.COVERED: {
            # By the layout, the facts that every namespace has, the fingerprints of the files, a
            # request's keys, or a private namespace.
            "": """
                device_config ec_transfer_config num_hash_lookahead_tokens quant_config
                model_share_config weight_transfer_config
            """,
            "cache_config.": """
                block_size cache_dtype effective_attention_block_size hash_block_size
                is_attention_free kv_cache_dtype_skip_layers kv_cache_layout kv_sharing_fast_prefill
                mamba_block_size mamba_cache_dtype mamba_page_size_padded mamba_ssm_cache_dtype
                mamba_cache_mode prefix_match_unit skip_page_size_padded sliding_window
                use_kda_recoverssm
            """,
            "attention_config.": "backend",
            "compilation_config.inductor_compile_config.": "*_pass",
            "model_config.": """
                code_revision config_format disable_sliding_window dtype hf_config hf_config_path
                hf_overrides hf_text_config max_model_len model model_class_overrides model_impl
                model_weights quantization quantization_config revision runner trust_remote_code
                word_embeddings_untied_by_checkpoint
            """,
            "model_config.multimodal_config.": """
                media_io_kwargs mm_encoder_attn_dtype mm_hasher_algorithm mm_processor_kwargs
                video_pruning_method video_pruning_rate
            """,
            "load_config.": "download_dir load_format",
            "lora_config.": "default_mm_loras lora_dtype",
            "parallel_config.": "distributed_executor_backend worker_extension_cls",
        },
        Effect.ROUNDING: {
            "": "optimization_level performance_mode",
            "compilation_config.": "*",
            "mamba_config.": """
                backend enable_stochastic_rounding prefill_backend ssu_algorithm
                stochastic_rounding_philox_rounds
            """,
            "model_config.": "disable_cascade_attn enforce_eager",
            "model_config.multimodal_config.": """
                mm_device_do_normalize mm_encoder_attn_backend mm_encoder_tp_mode
            """,
            "parallel_config.": """
                *cp_kv_cache_interleave_size all2all_backend data_parallel_size dbo_*
                dcp_comm_backend dcp_q_replicate disable_custom_all_reduce enable_dbo
                enable_elastic_ep enable_eplb enable_expert_parallel enable_hc_sp eplb_config
                expert_placement_strategy mori_ep_v2 pipeline_parallel_size tensor_parallel_size
                ubatch_size
            """,
            "attention_config.": """
                flash_attn_* flex_attn_* indexer_decode_cp indexer_logits_dtype
                indexer_sparse_logits minimax_m3_* sparse_mla_* tokenspeed_mla_min_split_kv
                tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend use_trtllm_attention
                flashinfer_paged_backend indexer_tp_shard_min_rows
            """,
            "kernel_config.": """
                *_autotune b12x_moe_uncompressed_scales flashinfer_sparse_mla_kernel ir_op_priority
                monokernel rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend
                step5_attention_backend deepep_v2_*
            """,
            "lora_config.": "fully_sharded_loras split_k_reduction",
            "additional_config.": """
                decode_backend gdn_prefill_backend kda_decode_backend kda_prefill_backend
            """,
        },
        Effect.CHANGES: {
            "": "additional_config diffusion_config ec_manager_config.*",
            "model_config.multimodal_config.": "mm_encoder_only",
            "cache_config.": """
                replayssm_buffer_len sliding_window_cache_dtype swa_bounded_replay use_replayssm
            """,
            "parallel_config.": "*_context_parallel_size sd_worker_cls worker_cls",
            "scheduler_config.": "scheduler_cls",
            "engram_config.": "peer_group_size",
            "speculative_config.": "prefill_context_kv_only speculator_options",
            "load_config.": "ignore_patterns model_loader_extra_config",
            "attention_config.": """
                backend_per_kind disable_flashinfer_q_quantization hisparse_config indexer_kv_dtype
                mla_prefill_backend use_non_causal use_prefill_query_quantization
            """,
            # Some of these kernels quantise activations that others leave alone.
            "kernel_config.": "amd_kernels linear_backend linear_backend_per_quant moe_backend",
            "compilation_config.": "inductor_passes",
            "lora_config.": """
                enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
                enable_tower_connector_lora target_modules
            """,
        },
        Effect.FILE: {"model_config.multimodal_config.": "mm_encoder_fp8_scale_path"},
    }
)

VARIABLES = Effects(
    {
        Effect.NONE: {
            "": """
                AZURE_* CMAKE_BUILD_TYPE CUDA_HOME CUDA_VISIBLE_DEVICES FORCE_COLOR LD_LIBRARY_PATH
                LOCAL_RANK MAX_JOBS MOONCAKE_* NO_COLOR NVCC_THREADS S3_* VERBOSE
            """,
            # Builds, paths, logs and addresses.
            "VLLM_": """
                *_SCOPES_FOR_PROFILING *_TIMEOUT *_TIMEOUT_S *_TIMEOUT_SECONDS ASSETS_* BUILD_*
                CACHE_ROOT CONFIGURE_LOGGING CONFIG_ROOT CPU_CI_ENV CUDART_SO_PATH
                CUDA_COMPATIBILITY_PATH DEBUG_* DISABLE_LOG_LOGO DOCKER_BUILD_CONTEXT DO_NOT_TRACK
                ENABLE_CUDA_COMPATIBILITY GC_DEBUG GPU_SYNC_CHECK HAS_FLASHINFER_CUBIN HOST_IP
                IMAGE_TAG LOGGING_* LOG_* LOOPBACK_IP MAIN_CUDA_VERSION NCCL_*_PATH NO_USAGE_STATS
                PATTERN_MATCH_DEBUG PORT PRECOMPILED_WHEEL_LOCATION PROCESS_NAME_PREFIX
                REQUEST_BODY_LOG_LEVEL RINGBUFFER_WARNING_INTERVAL RPC_BASE_PATH
                SKIP_*VERSION_SUFFIX TEST_FORCE_LOAD_FORMAT TRACE_FUNCTION USAGE_* USE_PRECOMPILED*
                XLA_CACHE_PATH XLA_CHECK_RECOMPILATION DSV41_EXPERT_COUNTS
            """
            # The API server, the tokenizer and the sampler.
            """
                ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN ALLOW_INSECURE_SERIALIZATION
                ALLOW_RUNTIME_LORA_UPDATING API_KEY BEAM_ALWAYS_CONSTRAIN_OUTPUT CHAT_TEMPLATE_*
                COMPUTE_NANS_IN_LOGITS DISABLE_REQUEST_ID_RANDOMIZATION ENABLE_COHERE_API
                ENABLE_RESPONSES_API_STORE ENFORCE_STRICT_TOOL_CALLING GPT_OSS_* HTTP_*
                KEEP_ALIVE_ON_ENGINE_DEATH KV_EVENTS_* LORA_RESOLVER_* MAX_* MEDIA_*
                RAISE_ON_LOGIT_NANS RUST_FRONTEND_PATH SERVER_DEV_MODE SKIP_MODEL_NAME_VALIDATION
                SYSTEM_START_DATE TOOL_* USE_EXPERIMENTAL_PARSER_CONTEXT USE_FASTOKENS
                USE_FLASHINFER_SAMPLER USE_RUST_* V1_OUTPUT_PROC_CHUNK_SIZE V1_USE_OUTLINES_CACHE
                XGRAMMAR_CACHE_MB XPU_USE_SAMPLER_KERNEL
            """
            # Processes, memory, caches of code, and the transport of bytes.
            """
                COMPILE_* CONFIDENTIAL_COMPUTE CPU_KVCACHE_SPACE CPU_SIM_MULTI_NUMA
                DEEPEP_BUFFER_SIZE_MB DEEP_GEMM_WARMUP DISABLE_COMPILE_CACHE DIST_IDENT DP_*
                EC_SIDE_CHANNEL_* ELASTIC_EP_* ENABLE_CUDAGRAPH_GC ENABLE_STARTUP_PLAN
                ENABLE_V1_MULTIPROCESSING FASTSAFETENSORS_QUEUE_SIZE FLASHINFER_AUTOTUNE_CACHE_DIR
                FLASHINFER_WORKSPACE_BUFFER_SIZE FORCE_AOT_LOAD GPU_NIC_PCIE_MAPPING KV_OFFLOAD_*
                MEMORY_PROFILER_* MOONCAKE_* MQ_MAX_CHUNK_BYTES_MB MSGPACK_ZERO_COPY_THRESHOLD
                NIC_SELECTION_VARS NIXL_SIDE_CHANNEL_* OBJECT_STORAGE_SHM_BUFFER_NAME P2P_*
                PP_TRANSPORT RANDOMIZE_DP_DUMMY_INPUTS RAY_* RELOAD_MODE ROCM_ENGRAM_HIP_VMM
                ROCM_SLEEP_MEM_CHUNK_SIZE SKIP_P2P_CHECK TRITON_JIT_WARMUP_NUM_THREADS USE_*AOT_*
                USE_BYTECODE_HOOK USE_LAYERNAME USE_SIMPLE_KV_OFFLOAD USE_SPINLOOP_EXT
                WEIGHT_OFFLOADING_* WORKER_MULTIPROC_METHOD WSL2_ENABLE_PIN_MEMORY
                CUDAGRAPH_WARMUP_* USE_RAY_*
            """,
        },
        Effect.COVERED: {
            "VLLM_": """
                ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE ALLOW_LONG_MAX_MODEL_LEN
                KV_CACHE_LAYOUT MLA_DISABLE MODEL_REDIRECT_PATH PLUGINS PP_LAYER_PARTITION
                SSM_CONV_STATE_LAYOUT TARGET_DEVICE USE_MODELSCOPE VIDEO_LOADER_BACKEND
            """
        },
        Effect.ROUNDING: {
            "VLLM_": """
                *_SHARD_SP_SHARED_EXPERT ALLREDUCE_USE_* BLOCKSCALE_FP8_GEMM_FLASHINFER COHERE2_*
                CPU_ATTN_SPLIT_KV CPU_NUM_OF_RESERVED_CPU CPU_OMP_THREADS_BIND
                CUSTOM_ALLREDUCE_ALGO DBO_COMM_SMS
                DCP_Q_REPLICATE DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE DEEPEP_LOW_LATENCY_USE_MNNVL
                DEEPEP_V2_* DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION DISABLE_PYNCCL
                DISABLE_SHARED_EXPERTS_STREAM DISTRIBUTED_USE_SPLIT_GROUP
                ENABLE_FLA_PACKED_RECURRENT_DECODE ENABLE_GEMM_RS ENABLE_HPC_OPS ENABLE_INDUCTOR_*
                FLASHINFER_ALLREDUCE_BACKEND FLASHINFER_AUTOTUNE_SKIP_OPS
                FLASHINFER_CUTEDSL_MOE_LOCALIZE_* GDN_DECODE_KERNEL K3_SHARDED_MARKOV
                KIMI_K3_DSA_LL64 KIMI_K3_GEMM_AR LORA_DISABLE_PDL LORA_ENABLE_DUAL_STREAM
                MARLIN_USE_ATOMIC_ADD MINIMAX_M3_MSA_CUTLASS_MIN_BATCH ML4_FUSIONS
                MOE_LOCALIZE_BACKFILL MOE_SKIP_PADDING MOE_USE_DEEP_GEMM MORI_*
                MULTI_STREAM_GEMM_TOKEN_THRESHOLD REPLICATE_EMBED RESIDUAL_SP_MIN_TOKENS
                SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD SKINNY_GEMM_MAX_WEIGHT_BYTES
                SPARSE_INDEXER_MAX_* TPU_USING_PATHWAYS TRITON_FORCE_FIRST_CONFIG TRITON_USE_TD
                TUNED_CONFIG_FOLDER USE_BREAKABLE_CUDAGRAPH USE_DEEP_GEMM
                USE_DEEP_GEMM_TMA_ALIGNED_SCALES USE_DIRECT_DCP_* USE_FLASHINFER_MOE_INT4
                USE_FUSED_* USE_HW_AGNOSTIC USE_LOCALITY_DOMAINS USE_NCCL_SYMM_MEM USE_OINK_OPS
                USE_STANDALONE_COMPILE USE_TRITON_AWQ XLA_USE_SPMD XPU_PP_MICROBATCH
                ZENTORCH_WEIGHT_PREPACK ENABLE_PREGRAD_PASSES KIMI_K3_HYBRID_EP_MOE
                USE_V2_MODEL_RUNNER XPU_FORCE_N_CONTIG_WEIGHT
            """,
            "VLLM_ROCM_": """
                AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS AITER_MLA_ASM_PADDING AITER_MOE_DISPATCH_POLICY
                FP8_PADDING MOE_PADDING MUSE_MOE_REDUCE_DTYPE MUSE_SP_MIN_TOKENS PARALLEL_INDEX_TOPK
                USE_AITER USE_AITER_CUSTOM_AR USE_AITER_FLYDSL_SPARSE_MLA
                USE_AITER_FUSION_SHARED_EXPERTS USE_AITER_LINEAR* USE_AITER_MHA USE_AITER_MLA
                USE_AITER_MOE USE_AITER_RMSNORM USE_AITER_TRITON_* USE_AITER_UNIFIED_ATTENTION
                USE_SKINNY_GEMM AITER_MLA_DCP_VERIFY MONO_DECODE
            """,
        },
        Effect.CHANGES: {
            # Most of these compute or send something at a lower precision.
            "VLLM_": """
                B12X_MOE_FP4_FORCE_A16 BATCH_INVARIANT CPU_INT4_W4A8 DEEPEPLL_NVFP4_DISPATCH
                DISABLED_KERNELS FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE FLOAT32_MATMUL_PRECISION
                FP8_MOE_REQUANT* HUMMING_* KIMI_K3_AUX_ATTN_RES_STREAM
                MOE_ROUTING_SIMULATION_STRATEGY MXFP*_EMULATION_DEQUANT_AT_LOAD STRICT_QUANT_SCHEME
                USE_DEEP_GEMM_E8M0 XPU_INC_WNA16_BACKEND XPU_SUPPORT_FP8_QUERY
                KIMI_K3_LOW_LATENCY_DECODE MARLIN_INPUT_DTYPE
            """,
            "VLLM_ROCM_": """
                FP8_MFMA_PAGE_ATTN MUSE_MOE_ONLINE_QUANT QUICK_REDUCE_* SHUFFLE_KV_CACHE_LAYOUT
                USE_AITER_FP4BMM USE_AITER_FP8BMM USE_AITER_MOE_A4W4_DSV4 USE_AITER_MOE_SITUV2
                AITER_MEGA_MOE_FUSE_SHARED_EXPERTS USE_AITER_FP4_ASM_GEMM VIT_FP8_PAD_HEAD_DIM
            """,
        },
    }
)
