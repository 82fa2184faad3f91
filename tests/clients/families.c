/* Each family, on values that can be worked out by hand, and with a wrong shape, dtype or index. */
#include "client.h"

static float x[] = {1, 2, -3, 4}, out[16];

static void add(void) {
    float residual[] = {2, -5, 6, -1}, weight[] = {1, 2}, summed[4];
    aclnnOwAddRmsNormOptions options = aclnnOwAddRmsNormDefaults();
    options.eps = 7;
    OK(aclnnOwAddRmsNormGetWorkspaceSize(f32(x, "2 2"), f32(residual, "2 2"), f32(weight, "2"), &options,
                                         f32(out, "2 2"), f32(summed, "2 2"), PLANNED));
    OK(run(aclnnOwAddRmsNorm));
    EXPECT(summed, 3, -3, 3, 3);
    EXPECT(out, 0.75, -1.5, 0.75, 1.5);

    aclFloat16 halves[] = {aclFloatToFloat16(4), aclFloatToFloat16(-4)};
    aclTensor* half = tensor(ACL_FLOAT16, halves, "2");
    OK(aclnnOwRmsNormGetWorkspaceSize(half, f32(weight, "2"), NULL, half, PLANNED));
    OK(run(aclnnOwRmsNorm));
    CHECK(aclFloat16ToFloat(halves[0]) == 1 && aclFloat16ToFloat(halves[1]) == -2);
    FAILS(aclnnOwRmsNormGetWorkspaceSize(half, f32(x, "3"), NULL, half, PLANNED), 161002, "rms_norm: weight: ");
}

static void gmm(void) {
    float weight[] = {1, 0, 0, 1, 1, 1}, bias[] = {0.5, 0, -2};
    owTensorSpec spec;
    OK(aclnnOwPackInferOutputs(f32(NULL, "3 2"), NULL, &spec, 1));
    void* bytes = malloc(spec.bytes);
    aclTensor* packed = keep(aclCreateTensor(spec.dims, spec.rank, spec.dataType, NULL, 0, ACL_FORMAT_ND, NULL, 0, bytes));
    OK(aclnnOwPackGetWorkspaceSize(f32(weight, "3 2"), NULL, packed, PLANNED));
    OK(run(aclnnOwPack));
    OK(aclnnOwUnpackGetWorkspaceSize(packed, NULL, f32(out, "3 2"), PLANNED));
    OK(run(aclnnOwUnpack));
    EXPECT(out, 1, 0, 0, 1, 1, 1);
    int32_t ids[] = {2, 0};
    OK(aclnnOwEmbeddingGetWorkspaceSize(tensor(ACL_INT32, ids, "2"), packed, NULL, f32(out, "2 2"), PLANNED));
    OK(run(aclnnOwEmbedding));
    EXPECT(out, 1, 1, 1, 0);

    OK(aclnnOwLinearGetWorkspaceSize(f32(x, "2 2"), f32(weight, "3 2"), NULL, f32(out, "2 3"), PLANNED));
    OK(run(aclnnOwLinear));
    EXPECT(out, 1, 2, 3, -3, 4, 1);
    aclnnOwLinearOptions options = aclnnOwLinearDefaults();
    options.bias = f32(bias, "3");
    options.activation = "ReLU";
    OK(aclnnOwLinearGetWorkspaceSize(f32(x, "2 2"), packed, &options, f32(out, "2 3"), PLANNED));
    OK(run(aclnnOwLinear));
    EXPECT(out, 1.5, 2, 1, 0, 4, 0);

    memset(bytes, 0, spec.bytes);
    OK(aclnnOwLinearGetWorkspaceSize(f32(x, "2 2"), packed, NULL, f32(out, "2 3"), PLANNED));
    FAILS(run(aclnnOwLinear), 161002, "linear: weight: ");
    options.activation = "tanh";
    FAILS(aclnnOwLinearInferOutputs(f32(x, "2 2"), packed, &options, &spec, 1), 161002, "activation: expected relu");
    FAILS(aclnnOwLinearInferOutputs(f32(x, "1 4"), packed, NULL, &spec, 1), 161002, "linear: weight: ");
    free(bytes);

    int32_t ends[] = {1, 1, 2};
    aclTensor *rows = f32(x, "2 2"), *groups = f32(weight, "3 1 2");
    OK(aclnnOwGroupedLinearGetWorkspaceSize(rows, groups, i32(ends, "3"), NULL, f32(out, "2 1"), PLANNED));
    OK(run(aclnnOwGroupedLinear));
    EXPECT(out, 1, 1);
    OK(aclnnOwGroupedLinearGetWorkspaceSize(rows, groups, i32(ends, "3"), NULL, f32(out, "2 1"), PLANNED));
    ends[2] = 3;
    FAILS(run(aclnnOwGroupedLinear), 161002, "grouped_linear: ends");
}

static void ffn(void) {
    float identity[] = {1, 0, 0, 1}, down[] = {2, 3};
    aclnnOwFfnOptions options = aclnnOwFfnDefaults();
    CHECK(strcmp(options.activation, "gelu") == 0);
    options.activation = "relu";
    aclTensor *rows = f32(x, "2 2"), *up = f32(identity, "2 2");
    OK(aclnnOwFfnGetWorkspaceSize(rows, up, f32(down, "1 2"), &options, f32(out, "2 1"), PLANNED));
    OK(run(aclnnOwFfn));
    EXPECT(out, 8, 12);

    OK(aclnnOwGatedFfnGetWorkspaceSize(f32(x, "1 2"), up, f32(down, "2 1"), NULL, f32(out, "1 2"), PLANNED));
    OK(run(aclnnOwGatedFfn));
    EXPECT(out, 4 / (1 + exp(-1.0)), 6 / (1 + exp(-1.0)));

    aclnnOwGatedFfnOptions gated = aclnnOwGatedFfnDefaults();
    gated.activation = "relu";
    gated.up = f32(identity + 2, "1 2");
    OK(aclnnOwGatedFfnGetWorkspaceSize(
        f32(x, "1 2"), f32(identity, "1 2"), f32(down, "2 1"), &gated, f32(out, "1 2"), PLANNED));
    OK(run(aclnnOwGatedFfn));
    EXPECT(out, 4, 6);
    /* The struct of a program that was compiled before it had `up`. */
    gated.struct_size = offsetof(aclnnOwGatedFfnOptions, up);
    OK(aclnnOwGatedFfnGetWorkspaceSize(f32(x, "1 2"), up, f32(down, "2 1"), &gated, f32(out, "1 2"), PLANNED));
    OK(run(aclnnOwGatedFfn));
    EXPECT(out, 4, 6);
    FAILS(aclnnOwFfnGetWorkspaceSize(tensor(ACL_BF16, x, "2 2"), rows, up, NULL, rows, PLANNED), 161002, "ffn: up: ");
}

static void moe(void) {
    float logits[] = {0, 5, 5, 7, 0, 7}, weights[4], rows[8];
    int32_t ids[4], slots[4], ends[3];
    aclTensor *tokens = f32(x, "2 2"), *id_tensor = i32(ids, "2 2"), *weight_tensor = f32(weights, "2 2");
    aclnnOwRouteOptions options = aclnnOwRouteDefaults();
    options.renormalize = true;
    OK(aclnnOwRouteGetWorkspaceSize(f32(logits, "2 3"), 2, &options, weight_tensor, id_tensor, PLANNED));
    OK(run(aclnnOwRoute));
    EXPECT(ids, 1, 2, 0, 2);
    EXPECT(weights, 0.5, 0.5, 0.5, 0.5);

    aclTensor *row_tensor = f32(rows, "4 2"), *slot_tensor = i32(slots, "2 2");
    OK(aclnnOwPermuteGetWorkspaceSize(tokens, id_tensor, 3, NULL, row_tensor, slot_tensor, i32(ends, "3"), PLANNED));
    OK(run(aclnnOwPermute));
    EXPECT(rows, -3, 4, 1, 2, 1, 2, -3, 4);
    EXPECT(ends, 1, 2, 4);
    OK(aclnnOwUnpermuteGetWorkspaceSize(row_tensor, slot_tensor, NULL, f32(out, "2 2"), PLANNED));
    OK(run(aclnnOwUnpermute));
    EXPECT(out, 2, 4, -6, 8);

    /* Every expert's gate is x[1] and its up is x[0]. Expert e scales by e + 1 into the first feature. */
    float gate_up[] = {0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0}, down[] = {1, 0, 2, 0, 3, 0};
    aclnnOwFusedMoeOptions fused = aclnnOwFusedMoeDefaults();
    fused.activation = "relu";
    OK(aclnnOwFusedMoeGetWorkspaceSize(tokens, f32(gate_up, "3 2 2"), f32(down, "3 2 1"), id_tensor, weight_tensor,
                                       &fused, f32(out, "2 2"), PLANNED));
    OK(aclSetAclOpExecutorRepeatable(planned));
    OK(run(aclnnOwFusedMoe));
    EXPECT(out, 5, 0, -24, 0);
    ids[3] = 3;
    FAILS(run(aclnnOwFusedMoe), 161002, "fused_moe: ids");
    EXPECT(out, 5, 0, -24, 0);
    OK(aclDestroyAclOpExecutor(planned));
    FAILS(aclnnOwRouteGetWorkspaceSize(tokens, -1, NULL, weight_tensor, id_tensor, PLANNED), 161002, "route: k: ");
}

static void attention(void) {
    float zeros[5] = {0}, values[] = {1, 2, 3, 4, 5}, lse[2];
    aclTensor *q = f32(zeros, "1 1 2 1"), *k = f32(zeros, "1 1 5 1"), *v = f32(values, "1 1 5 1");
    aclTensor* result = f32(out, "1 1 2 1");
    aclnnOwAttentionOptions options = aclnnOwAttentionDefaults();
    options.causal = true;
    OK(aclnnOwAttentionGetWorkspaceSize(q, k, v, &options, result, PLANNED));
    OK(run(aclnnOwAttention));
    EXPECT(out, 2.5, 3);

    const int64_t top_left = 0;
    options.causal_offset = &top_left;
    options.lse = f32(lse, "1 1 2");
    FAILS(aclnnOwAttentionGetWorkspaceSize(q, k, v, &options, result, PLANNED), 161002, "return_lse is not set");
    options.return_lse = true;
    OK(aclnnOwAttentionGetWorkspaceSize(q, k, v, &options, result, PLANNED));
    OK(run(aclnnOwAttention));
    EXPECT(out, 1, 1.5);
    EXPECT(lse, 0, log(2.0));
    options.lse = NULL;
    FAILS(aclnnOwAttentionGetWorkspaceSize(q, k, v, &options, result, PLANNED), 161001, "attention: lse: ");
    FAILS(aclnnOwAttentionGetWorkspaceSize(q, k, q, NULL, result, PLANNED), 161002, "attention: v: ");
}

static void posembedding(void) {
    float cosines[] = {0, 0, 0, 0}, sines[] = {1, 1, 1, 1};
    aclnnOwRopeOptions options = aclnnOwRopeDefaults();
    aclTensor *row = f32(x, "4"), *result = f32(out, "4"), *sin_table = f32(sines, "4");
    OK(aclnnOwRopeGetWorkspaceSize(row, f32(cosines, "4"), sin_table, &options, result, PLANNED));
    OK(run(aclnnOwRope));
    EXPECT(out, 3, -4, 1, 2);
    options.interleaved = true;
    OK(aclnnOwRopeGetWorkspaceSize(row, f32(cosines, "4"), sin_table, &options, result, PLANNED));
    OK(run(aclnnOwRope));
    EXPECT(out, -2, 1, -4, -3);
    FAILS(aclnnOwRopeGetWorkspaceSize(row, tensor(ACL_INT32, x, "4"), sin_table, NULL, result, PLANNED), 161002, "rope: cos: ");
}

static void sampling(void) {
    float logits[] = {0, 2, 1, 2}, random[] = {0.7f};
    int32_t id[] = {-1};
    aclnnOwSampleOptions options = aclnnOwSampleDefaults();
    OK(aclnnOwSampleGetWorkspaceSize(f32(logits, "1 4"), NULL, tensor(ACL_INT32, id, "1"), PLANNED));
    OK(run(aclnnOwSample));
    CHECK(id[0] == 1);
    options.random = f32(random, "1");
    options.top_k = 2;
    OK(aclnnOwSampleGetWorkspaceSize(f32(logits, "1 4"), &options, tensor(ACL_INT32, id, "1"), PLANNED));
    OK(run(aclnnOwSample));
    CHECK(id[0] == 3);
}

static void recurrent(void) {
    float weight[] = {10, 1}, states[] = {0, 7};
    int32_t slots[] = {1}, ends[] = {4};
    aclnnOwCausalConvOptions options = aclnnOwCausalConvDefaults();
    options.ends = tensor(ACL_INT32, ends, "1");
    aclTensor* slot = tensor(ACL_INT32, slots, "1");
    OK(aclnnOwCausalConvGetWorkspaceSize(f32(x, "4 1"), f32(weight, "1 2"), f32(states, "2 1 1"), slot, &options,
                                         f32(out, "4 1"), PLANNED));
    OK(run(aclnnOwCausalConv));
    EXPECT(out, 71, 12, 17, -26);
    EXPECT(states, 0, 4);
    FAILS(aclnnOwCausalConvGetWorkspaceSize(f32(x, "4 1"), f32(weight, "1 2"), f32(states, "2 1 1"), slot, NULL,
                                            f32(out, "4 1"), PLANNED),
          161002, "causal_conv: slots: ");
}

int main(void) {
    add();
    gmm();
    ffn();
    moe();
    attention();
    posembedding();
    sampling();
    recurrent();
    return finish();
}
