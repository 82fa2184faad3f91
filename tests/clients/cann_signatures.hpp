// The parameters of each entry point in CANN's order, written apart from the definitions.
// ! marks a pointer without const, ~ a float, and ? a tensor of indices that are checked.
#define ENTRY(name, list) {#name, entry(name##GetWorkspaceSize, name, list)}

static std::map<string, EntryPoint> entry_points() {
    const string ffn =
        "x weight1 weight2 expertTokens bias1 bias2 scale offset deqScale1 deqScale2 antiquantScale1 "
        "antiquantScale2 antiquantOffset1 antiquantOffset2 activation innerPrecise ";
    const string grouped =
        "x weight biasOptional scaleOptional offsetOptional antiquantScaleOptional antiquantOffsetOptional "
        "perTokenScaleOptional groupListOptional? activationInputOptional activationQuantScaleOptional "
        "activationQuantOffsetOptional splitItem groupType groupListType actType ";
    const string grouped_outputs = "out! activationFeatureOutOptional! dynQuantScaleOutOptional!";
    const string forward =
        "query key value realShiftOptional dropMaskOptional paddingMaskOptional attenMaskOptional "
        "prefixOptional ";
    const string backward =
        "query keyIn value dy pseShiftOptional dropMaskOptional paddingMaskOptional attenMaskOptional "
        "softmaxMaxOptional softmaxSumOptional softmaxInOptional attentionInOptional prefixOptional ";
    const string lengths = "actualSeqQLenOptional actualSeqKvLenOptional ",
                 starts = "qStartIdxOptional kvStartIdxOptional ";
    const string training =
        "scaleValue keepProb preTokens nextTokens headNum inputLayout! innerPrecise sparseMode ";
    const string results = "softmaxMaxOut softmaxSumOut softmaxOutOut attentionOutOut",
                 gradients = "dqOut dkOut dvOut dpseOut ";
    const string reduction = "x1 x2 bias group reduceOp commTurn streamMode output";
    const string ranks =
        "groupEp epWorldSize epRankId moeExpertNum groupTp tpWorldSize tpRankId expertShardType "
        "sharedExpertNum "
        "sharedExpertRankNum ";
    const string product = "x weight scale biasOptional ",
                 offsets = "offsetOptional antiquantScaleOptional antiquantOffsetOptional ";
    const string finalize =
        "perTokenScaleOptional groupList? sharedInputOptional logit rowIndex? dtype sharedInputWeight~ "
        "sharedInputOffset transposeX transposeW groupListType ";
    const string prolog =
        "tokenX weightDq weightUqQr weightUk weightDkvKr rmsnormGammaCq rmsnormGammaCkv ropeSin ropeCos ";
    const string prolog_scales =
        "dequantScaleXOptional dequantScaleWDqOptional dequantScaleWUqQrOptional "
        "dequantScaleWDkvKrOptional quantScaleCkvOptional quantScaleCkrOptional smoothScalesCqOptional ";
    const string uneven =
        "gmmX gmmWeight sendCountsTensorOptional recvCountsTensorOptional mmXOptional mmWeightOptional "
        "group epWorldSize sendCounts recvCounts transGmmWeight transMmWeight ";
    const string even = "x weight biasOptional groupEp groupTp epWorldSize tpWorldSize shardType ";
    return {
        ENTRY(aclnnAdd, "self other alpha out!"),
        ENTRY(aclnnAddExample, "x1 x2 out"),
        ENTRY(aclnnMoeGatingTopKSoftmax, "x finishedOptional k yOut expertIdxOut rowIdxOut"),
        ENTRY(
            aclnnMoeGatingTopKSoftmaxV2,
            "x finishedOptional k renorm outputSoftmaxResultFlag yOut expertIdxOut softmaxResultOutOptional"),
        ENTRY(
            aclnnMoeGatingTopK,
            "x biasOptional k kGroup groupCount groupSelectMode renorm normType outFlag routedScalingFactor "
            "eps yOut expertIdxOut outOut"),
        ENTRY(aclnnMoeInitRoutingV2,
              "x expertIdx? activeNumOptional expertCapacityOptional expertNumOptional dropPadModeOptional "
              "expertTokensCountOrCumsumFlagOptional expertTokensBeforeCapacityFlagOptional expandedXOut "
              "expandedRowIdxOut expertTokensCountOrCumsumOutOptional expertTokensBeforeCapacityOutOptional"),
        ENTRY(aclnnMoeFinalizeRoutingV2,
              "expandedX expandedRowIdx? x1Optional x2Optional biasOptional scalesOptional expertIdxOptional "
              "dropPadMode out"),
        ENTRY(aclnnMoeComputeExpertTokens, "sortedExperts numExperts out"),
        ENTRY(aclnnMoeTokenPermute,
              "tokens indices? numOutTokens paddedMode permuteTokensOut sortedIndicesOut"),
        ENTRY(aclnnMoeTokenUnpermute,
              "permutedTokens sortedIndices probsOptional paddedMode restoreShapeOptional out!"),
        ENTRY(aclnnMoeTokenUnpermuteWithEp,
              "permutedTokens sortedIndices probsOptional numTopk rangeOptional paddedMode "
              "restoreShapeOptional out"),
        ENTRY(aclnnMoeTokenUnpermuteWithEpGrad,
              "unpermutedTokensGrad sortedIndices permutedTokensOptional probsOptional paddedMode "
              "restoreShapeOptional rangeOptional topkNum permutedTokensGradOut probsGradOut"),
        ENTRY(aclnnMoeReRouting,
              "tokens expertTokenNumPerRank? perTokenScalesOptional expertTokenNumType idxType "
              "permuteTokensOut "
              "permutePerTokenScalesOut permuteTokenIdxOut expertTokenNumOut"),
        ENTRY(aclnnFFN, ffn + "y"),
        ENTRY(aclnnFFNV2, ffn + "tokensIndexFlag y"),
        ENTRY(aclnnFFNV3,
              "x weight1 weight2 expertTokensOptional? bias1Optional bias2Optional scaleOptional "
              "offsetOptional "
              "deqScale1Optional deqScale2Optional antiquantScale1Optional antiquantScale2Optional "
              "antiquantOffset1Optional "
              "antiquantOffset2Optional activation innerPrecise tokensIndexFlag y"),
        ENTRY(aclnnGroupedMatmulV4, grouped + grouped_outputs),
        ENTRY(aclnnGroupedMatmulV5, grouped + "tuningConfigOptional! " + grouped_outputs),
        ENTRY(aclnnGroupedMatmulSwigluQuant,
              "x weight bias offset weightScale xScale groupList? output! outputScale! outputOffset!"),
        ENTRY(aclnnGroupedMatmulAdd, "x weight groupList? yRef! transposeX transposeWeight groupType"),
        ENTRY(aclnnFlashAttentionScore, forward + training + results),
        ENTRY(aclnnFlashAttentionScoreV2, forward + starts + training + "pseType " + results),
        ENTRY(aclnnFlashAttentionVarLenScore, forward + lengths + training + results),
        ENTRY(aclnnFlashAttentionVarLenScoreV4,
              forward + lengths + training + "softmaxOutLayout! " + results),
        ENTRY(aclnnFlashAttentionScoreGrad, backward + training + gradients),
        ENTRY(aclnnFlashAttentionScoreGradV2, backward + starts + training + "pseType " + gradients),
        ENTRY(aclnnFlashAttentionUnpaddingScoreGrad, backward + lengths + training + gradients),
        ENTRY(aclnnFlashAttentionUnpaddingScoreGradV4,
              backward + lengths + training + gradients + "softmaxInLayout!"),
        ENTRY(aclnnPromptFlashAttentionV3,
              "query key value pseShift attenMask actualSeqLengths actualSeqLengthsKv deqScale1 quantScale1 "
              "deqScale2 quantScale2 quantOffset2 numHeads scaleValue preTokens nextTokens inputLayout! "
              "numKeyValueHeads sparseMode innerPrecise attentionOut"),
        ENTRY(aclnnIncreFlashAttentionV4,
              "query key value pseShift attenMask actualSeqLengths dequantScale1 quantScale1 dequantScale2 "
              "quantScale2 quantOffset2 antiquantScale antiquantOffset blocktable? kvPaddingSize numHeads "
              "scaleValue inputLayout! numKeyValueHeads blockSize innerPrecise attentionOut"),
        ENTRY(aclnnFusedInferAttentionScoreV4,
              "query key value pseShiftOptional attenMaskOptional actualSeqLengthsOptional "
              "actualSeqLengthsKvOptional deqScale1Optional "
              "quantScale1Optional deqScale2Optional quantScale2Optional quantOffset2Optional "
              "antiquantScaleOptional "
              "antiquantOffsetOptional blockTableOptional? queryPaddingSizeOptional kvPaddingSizeOptional "
              "keyAntiquantScaleOptional "
              "keyAntiquantOffsetOptional valueAntiquantScaleOptional valueAntiquantOffsetOptional "
              "keySharedPrefixOptional "
              "valueSharedPrefixOptional actualSharedPrefixLenOptional queryRopeOptional keyRopeOptional "
              "keyRopeAntiquantScaleOptional "
              "dequantScaleQueryOptional learnableSinkOptional numHeads scaleValue preTokens nextTokens "
              "inputLayout! numKeyValueHeads "
              "sparseMode innerPrecise blockSize antiquantMode softmaxLseFlag keyAntiquantMode "
              "valueAntiquantMode queryQuantMode "
              "attentionOut softmaxLse"),
        ENTRY(aclnnRotaryPositionEmbedding, "x cos sin mode out!"),
        ENTRY(aclnnRotaryPositionEmbeddingGrad, "dy cos sin xOptional mode dxOut dcosOut dsinOut"),
        ENTRY(aclnnApplyRotaryPosEmb, "queryRef! keyRef! cos sin layout"),
        ENTRY(aclnnApplyRotaryPosEmbV2, "queryRef! keyRef! cos sin layout rotaryMode!"),
        ENTRY(aclnnRopeWithSinCosCache,
              "positions? queryIn keyIn cosSinCache mropeSection headSize isNeoxStyle queryOut! keyOut!"),
        ENTRY(aclnnMatmulAllReduce, reduction),
        ENTRY(aclnnMatmulReduceScatter, reduction),
        ENTRY(aclnnAllGatherMatmul, "x1 x2 bias group gatherIndex commTurn streamMode output gatherOut"),
        ENTRY(aclnnMatmulAllReduceAddRmsNorm,
              "x1 x2 bias residual gamma epsilon group reduceOp commTurn streamMode y normOut"),
        ENTRY(aclnnMoeDistributeDispatchV2,
              "x expertIds? scalesOptional xActiveMaskOptional expertScalesOptional " + ranks +
                  "quantMode globalBs expertTokenNumsType commAlg expandXOut! dynamicScalesOut! "
                  "assistInfoForCombineOut! expertTokenNumsOut! epRecvCountsOut! tpRecvCountsOut! "
                  "expandScalesOut!"),
        ENTRY(aclnnMoeDistributeCombineV2,
              "expandX expertIds? assistInfoForCombine epSendCounts expertScales tpSendCountsOptional "
              "xActiveMaskOptional activationScaleOptional weightScaleOptional groupListOptional "
              "expandScalesOptional sharedExpertXOptional " +
                  ranks + "globalBs outDtype commQuantMode groupListType commAlg xOut!"),
        ENTRY(aclnnMoeInitRouting,
              "x rowIdx? expertIdx activeNum expandedXOut expandedRowIdxOut expandedExpertIdxOut"),
        ENTRY(aclnnMoeInitRoutingQuantV2,
              "x expertIdx? scaleOptional offsetOptional activeNumOptional expertCapacityOptional "
              "expertNumOptional dropPadModeOptional expertTokensCountOrCumsumFlagOptional "
              "expertTokensBeforeCapacityFlagOptional quantMode expandedXOut expandedRowIdxOut "
              "expertTokensCountOrCumsumOutOptional expertTokensBeforeCapacityOutOptional "
              "dynamicQuantScaleOutOptional"),
        ENTRY(aclnnMoeInitRoutingV3,
              "x expertIdx scaleOptional offsetOptional activeNum expertCapacity expertNum dropPadMode "
              "expertTokensNumType expertTokensNumFlag quantMode activeExpertRangeOptional rowIdxType "
              "expandedXOut expandedRowIdxOut expertTokensCountOrCumsumOut expandedScaleOut"),
        ENTRY(aclnnMoeFinalizeRouting,
              "expandedX x1 x2Optional biasOptional scalesOptional expandedRowIdx? expertIdxOptional out"),
        ENTRY(aclnnMoeTokenPermuteGrad, "permutedOutputGrad sortedIndices numTopk paddedMode out"),
        ENTRY(aclnnMoeTokenUnpermuteGrad,
              "permutedTokens unpermutedTokensGrad sortedIndices probsOptional paddedMode "
              "restoreShapeOptional permutedTokensGradOut probsGradOut"),
        ENTRY(aclnnMoeTokenPermuteWithRoutingMap,
              "tokens routingMap probsOptional numOutTokens dropAndPad permuteTokensOut "
              "permuteProbsOutOptional sortedIndicesOut"),
        ENTRY(aclnnMoeTokenPermuteWithRoutingMapGrad,
              "permutedTokensGrad permutedProbsGradOptional sortedIndices? routingMap expertsNum tokensNum "
              "dropAndPad tokensGradOut probsGradOutOptional"),
        ENTRY(aclnnMoeTokenUnpermuteWithRoutingMap,
              "permutedTokens sortedIndices? routingMapOptional probsOptional dropAndPad "
              "restoreShapeOptional unpermutedTokensOut outIndexOut permuteTokenIdOut "
              "permuteProbsOutOptional"),
        ENTRY(aclnnMoeTokenUnpermuteWithRoutingMapGrad,
              "unpermutedTokensGrad outIndex? permuteTokenId routingMapOptional permutedTokensOptional "
              "probsOptional dropAndPad restoreShapeOptional permutedTokensGradOut probsGradOutOptional"),
        ENTRY(aclnnGroupedMatmulFinalizeRoutingV2, product + offsets + finalize + "out!"),
        ENTRY(aclnnGroupedMatmulFinalizeRoutingV3,
              product + offsets + finalize + "tuningConfigOptional out!"),
        ENTRY(aclnnGroupedMatmulFinalizeRoutingWeightNz, product + finalize + "out!"),
        ENTRY(aclnnGroupedMatmulFinalizeRoutingWeightNzV2,
              product + offsets + finalize + "tuningConfigOptional out!"),
        ENTRY(aclnnMlaPrologV2WeightNz,
              prolog + "cacheIndex kvCacheRef! krCacheRef! " + prolog_scales +
                  "rmsnormEpsilonCq rmsnormEpsilonCkv cacheModeOptional! queryOut queryRopeOut "
                  "dequantScaleQNopeOutOptional"),
        ENTRY(aclnnMlaPrologV3WeightNz,
              prolog + "kvCacheRef! krCacheRef! cacheIndexOptional " + prolog_scales +
                  "actualSeqLenOptional kNopeClipAlphaOptional rmsnormEpsilonCq rmsnormEpsilonCkv "
                  "cacheModeOptional! weightQuantMode kvCacheQuantMode queryQuantMode ckvkrRepoMode "
                  "quantScaleRepoMode tileSize qcQrScale kcScale queryOut queryRopeOut "
                  "dequantScaleQNopeOutOptional queryNormOutOptional dequantScaleQNormOutOptional"),
        ENTRY(aclnnNsaCompress,
              "input weight actSeqLenOptional layoutOptional! compressBlockSize compressStride "
              "actSeqLenType output"),
        ENTRY(aclnnNsaCompressGrad,
              "outputGrad input weight actSeqLenOptional compressBlockSize compressStride actSeqLenType "
              "layoutOptional! inputGradOut weightGradOut"),
        ENTRY(aclnnNsaCompressWithCache,
              "input weight slotMapping actSeqLenOptional blockTableOptional layoutOptional! "
              "compressBlockSize compressStride actSeqLenType pageBlockSize outputCache!"),
        ENTRY(aclnnNsaCompressAttention,
              "query key value attenMaskOptional topkMaskOptional actualSeqQLenOptional "
              "actualCmpSeqKvLenOptional actualSelSeqKvLenOptional scaleValue headNum inputLayout! "
              "sparseMode compressBlockSize compressStride selectBlockSize selectBlockCount softmaxMaxOut "
              "softmaxSumOut attentionOutOut topkIndicesOut"),
        ENTRY(aclnnNsaCompressAttentionInfer,
              "query key value attentionMaskOptional blockTableOptional? actualQSeqLenOptional "
              "actualCmpKvSeqLenOptional actualSelKvSeqLenOptional topKMaskOptional numHeads "
              "numKeyValueHeads selectBlockSize selectBlockCount compressBlockSize compressBlockStride "
              "scaleValue layoutOptional! pageBlockSize sparseMode output topKOutput"),
        ENTRY(aclnnNsaSelectedAttention,
              "query key value topkIndices? attenMaskOptional actualSeqQLenOptional actualSeqKvLenOptional "
              "scaleValue headNum inputLayout! sparseMode selectedBlockSize selectedBlockCount "
              "softmaxMaxOut softmaxSumOut attentionOut"),
        ENTRY(aclnnNsaSelectedAttentionGrad,
              "query key value attentionOut attentionOutGrad softmaxMax softmaxSum topkIndices? "
              "actualSeqQLenOptional actualSeqKvLenOptional attenMaskOptional scaleValue selectedBlockSize "
              "selectedBlockCount headNum inputLayout! sparseMode dqOut dkOut dvOut"),
        ENTRY(aclnnNsaSelectedAttentionInfer,
              "query key value topkIndices? attenMaskOptional blockTableOptional? actualQSeqLenOptional "
              "actualKvSeqLenOptional layoutOptional! numHeads numKeyValueHeads selectBlockSize "
              "selectBlockCount pageBlockSize scaleValue sparseMode output"),
        ENTRY(aclnnInterleaveRope, "x cos sin out!"),
        ENTRY(aclnnDequantRopeQuantKvcache,
              "x cos sin kCacheRef! vCacheRef! indices scaleK scaleV offsetKOptional offsetVOptional "
              "weightScaleOptional activationScaleOptional biasOptional sizeSplits quantModeOptional! "
              "layoutOptional! kvOutput cacheModeOptional! qOut kOut vOut"),
        ENTRY(aclnnInplaceMatmulAllReduceAddRmsNorm,
              "x1 x2 bias residual gamma epsilon group reduceOp commTurn streamMode normOut"),
        ENTRY(aclnnMoeDistributeDispatch,
              "x expertIds? scalesOptional xActiveMaskOptional expertScalesOptional " + ranks +
                  "quantMode globalBs expertTokenNumsType expandXOut! dynamicScalesOut! expandIdxOut! "
                  "expertTokenNumsOut! epRecvCountsOut! tpRecvCountsOut! expandScalesOut!"),
        ENTRY(aclnnMoeDistributeCombine,
              "expandX expertIds? expandIdx epSendCounts expertScales tpSendCountsOptional "
              "xActiveMaskOptional activationScaleOptional weightScaleOptional groupListOptional "
              "expandScalesOptional " +
                  ranks + "globalBs outDtype commQuantMode groupListType xOut!"),
        ENTRY(aclnnMoeDistributeCombineAddRmsNorm,
              "expandX expertIds? assistInfoForCombine epSendCounts expertScales residualX gamma "
              "tpSendCountsOptional xActiveMaskOptional activationScaleOptional weightScaleOptional "
              "groupListOptional expandScalesOptional sharedExpertXOptional " +
                  ranks +
                  "globalBs outDtype commQuantMode groupListType commAlg normEps~ yOut! rstdOut! xOut!"),
        ENTRY(aclnnMoeUpdateExpert,
              "expertIds? eplbTable? expertScalesOptional pruningThresholdOptional activeMaskOptional "
              "localRankId worldSize balanceMode balancedExpertIds balancedActiveMask"),
        ENTRY(aclnnAlltoAllvGroupedMatMul, uneven + "permuteOutFlag gmmY mmYOptional permuteOutOptional"),
        ENTRY(aclnnGroupedMatMulAlltoAllv, uneven + "gmmY mmYOptional"),
        ENTRY(aclnnAlltoAllAllGatherBatchMatMul, even + "actType y1 y2Optional y3Optional"),
        ENTRY(aclnnBatchMatMulReduceScatterAlltoAll, even + "out"),
        ENTRY(aclnnDistributeBarrier, "xRef group worldSize"),
    };
}
