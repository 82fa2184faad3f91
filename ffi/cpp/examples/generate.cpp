// Continues a list of token ids with a Llama checkpoint. A step, from the embedding to the sampled token, is one
// Program on a paged cache.
//
//     c++ -std=c++17 generate.cpp -o generate $(pkg-config --cflags --libs opwright-static)
//     ./generate MODEL_DIR --temperature=0.8 --top-p=0.9 1 504 3575
//
// It reads config.json and one model.safetensors. It has no tokenizer and does not read generation_config.json, so it
// prints as many ids as --tokens says. The weights keep their type, and everything else is f32.
#include <iostream>
#include <numeric>
#include <random>

#include "checkpoint.hpp"

using namespace opwright;
using Ids = std::vector<std::int32_t>;

// Tokens in a page of the cache.
constexpr std::int32_t page_size = 32;
// The most tokens of the prompt in one step, which bounds the workspace.
constexpr std::int64_t max_chunk = 512;

struct Config {
    std::int64_t layers, heads, kv_heads, head_size;
    bool tied_embeddings;
    RmsNormOptions norm;
    RopeTablesOptions rope;

    // The defaults are those of transformers. What else would change the results is refused.
    explicit Config(const Json& json) {
        require(json.text("model_type") == "llama", "model_type: expected llama, got " + json.text("model_type"));
        json.refuse_unless("hidden_act", "silu");
        json.refuse_unless("is_causal", "true");
        json.refuse_unless("transformers_weights", "model.safetensors");
        for (const char* name : {"attention_bias", "mlp_bias"}) json.refuse_unless(name, "false");
        for (const char* name : {"sliding_window", "attention_chunk_size", "per_layer_config", "quantization_config"}) {
            json.refuse_unless(name, "null");
        }
        layers = json.number("num_hidden_layers");
        for (std::int64_t index = 0; json.has("layer_types." + std::to_string(index)); ++index) {
            json.refuse_unless("layer_types." + std::to_string(index), "full_attention");
        }
        heads = json.number("num_attention_heads");
        require(heads > 0, "num_attention_heads: expected 1 or more");
        kv_heads = json.has("num_key_value_heads") ? json.number("num_key_value_heads") : heads;
        head_size = json.has("head_dim") ? json.number("head_dim") : json.number("hidden_size") / heads;
        tied_embeddings = json.text("tie_word_embeddings", "false") == "true";
        norm.eps = json.number<double>("rms_norm_eps", "1e-6");

        // transformers 4 saves rope_theta and rope_scaling, and 5 saves both in rope_parameters.
        const std::string group = json.has("rope_scaling") ? "rope_scaling." : "rope_parameters.";
        const auto either = [&](const std::string& first, const std::string& second) {
            return json.has(first) ? first : second;
        };
        json.refuse_unless(either(group + "partial_rotary_factor", "partial_rotary_factor"), "1");
        json.refuse_unless(group + "full_attention", "null");
        rope.theta = json.number<double>(either(group + "rope_theta", "rope_theta"), "10000");
        const std::string type = either(group + "rope_type", group + "type");
        if (json.text(type, "default") != "llama3") {
            json.refuse_unless(type, "default");
            return;
        }
        const std::string original = "original_max_position_embeddings";
        rope.scaling = "llama3";
        rope.factor = json.number<double>(group + "factor");
        rope.original_max_position_embeddings = json.number(either(original, group + original));
        rope.low_freq_factor = json.number<double>(group + "low_freq_factor");
        rope.high_freq_factor = json.number<double>(group + "high_freq_factor");
    }
};

struct Layer {
    Tensor attention_norm, q, k, v, output, ffn_norm, gate, up, down;
};

struct Weights {
    Tensor embedding, norm;
    // Absent if the embedding serves as it.
    std::optional<Tensor> head;
    std::vector<Layer> layers;
};

static Weights load(const Safetensors& file, const Config& config) {
    const auto matrix = [&](const std::string& name) { return pack(file.weight(name)); };
    const auto vector = [&](const std::string& name) { return file.weight(name).cast(DType::F32); };
    Weights weights{matrix("model.embed_tokens"), vector("model.norm"), {}, {}};
    if (file.has("lm_head") || !config.tied_embeddings) weights.head = matrix("lm_head");
    for (std::int64_t index = 0; index < config.layers; ++index) {
        const std::string layer = "model.layers." + std::to_string(index) + ".";
        const std::string attention = layer + "self_attn.";
        weights.layers.push_back({vector(layer + "input_layernorm"), matrix(attention + "q_proj"),
                                  matrix(attention + "k_proj"), matrix(attention + "v_proj"),
                                  matrix(attention + "o_proj"), vector(layer + "post_attention_layernorm"),
                                  matrix(layer + "mlp.gate_proj"), matrix(layer + "mlp.up_proj"),
                                  matrix(layer + "mlp.down_proj")});
    }
    return weights;
}

// A step of `count` tokens. Positions and lengths are inputs, so nothing is planned again as the text grows.
static Program record_step(const Config& config, const Weights& weights, const Shape& cache_shape, std::int64_t count,
                           SampleOptions sampling) {
    return Program::record([&](Recorder& recorder) {
        const View ids = recorder.input(DType::I32, {count});
        const View positions = recorder.input(DType::I32, {count, 1});
        const View cache_slots = recorder.input(DType::I32, {count});
        const View block_table = recorder.input(DType::I32, {1, cache_shape[0]});
        const View length = recorder.input(DType::I32, {1});
        PagedAttentionOptions attention;
        attention.q_ends = recorder.input(DType::I32, {1});
        attention.causal = true;
        sampling.random = recorder.input(DType::F32, {1});

        const auto [cos, sin] = rope_tables(positions, config.head_size, config.rope);
        EmbeddingOptions in_f32;
        in_f32.dtype = "f32";
        Tensor x = embedding(ids, weights.embedding, in_f32);
        for (const Layer& layer : weights.layers) {
            const ViewMut keys = recorder.updated(DType::F32, cache_shape);
            const ViewMut values = recorder.updated(DType::F32, cache_shape);
            const Tensor normed = rms_norm(x, layer.attention_norm, config.norm);
            // A slot has no memory, so a view of it may outlast its Tensor.
            const auto project = [&](const Tensor& weight, std::int64_t heads) {
                return linear(normed, weight).reshape({count, heads, config.head_size});
            };
            const Tensor q = rope(project(layer.q, config.heads), cos, sin);
            const Tensor k = rope(project(layer.k, config.kv_heads), cos, sin);
            write_cache(k, project(layer.v, config.kv_heads), keys, values, cache_slots);
            const Tensor mixed = paged_attention(q, keys, values, block_table, length, attention);
            x = add(x, linear(mixed.reshape({count, config.heads * config.head_size}), layer.output));

            GatedFfnOptions ffn;
            ffn.up = layer.up;
            x = add(x, gated_ffn(rms_norm(x, layer.ffn_norm, config.norm), layer.gate, layer.down, ffn));
        }
        const Tensor last = rms_norm(x.slice(0, count - 1, count), weights.norm, config.norm);
        return std::vector<View>{sample(linear(last, weights.head ? *weights.head : weights.embedding), sampling)};
    });
}

struct Arguments {
    std::string folder;
    Ids prompt;
    std::int32_t tokens = 64;
    std::int64_t seed = 0;
    SampleOptions sampling;

    explicit Arguments(const std::vector<std::string>& words) {
        sampling.temperature = 0;
        for (const std::string& word : words) {
            const std::string name = word.substr(0, word.find('='));
            const std::string value = word.substr(word.find('=') + 1);
            if (name == "--tokens") tokens = parse<std::int32_t>(name, value);
            else if (name == "--temperature") sampling.temperature = parse<double>(name, value);
            else if (name == "--top-k") sampling.top_k = parse<std::int64_t>(name, value);
            else if (name == "--top-p") sampling.top_p = parse<double>(name, value);
            else if (name == "--min-p") sampling.min_p = parse<double>(name, value);
            else if (name == "--seed") seed = parse<std::int64_t>(name, value);
            else if (name.rfind("--", 0) == 0) throw std::runtime_error("there is no option " + name);
            else if (folder.empty()) folder = word;
            else prompt.push_back(parse<std::int32_t>("a token's id", word));
        }
        require(!prompt.empty(), "usage: generate MODEL_DIR [--tokens=64] [--temperature=0] [--top-k=0] [--top-p=1] "
                                 "[--min-p=0] [--seed=0] ID...");
    }
};

static void generate(const Arguments& arguments) {
    const std::string config_path = arguments.folder + "/config.json";
    const Config config(Json(config_path, read_file(config_path)));
    require(!std::ifstream(arguments.folder + "/adapter_config.json"), "this example cannot apply adapter_config.json");
    const Weights weights = load(Safetensors(arguments.folder + "/model.safetensors"), config);

    Ids text = arguments.prompt;
    const auto prompt_size = static_cast<std::int64_t>(text.size());
    const std::int64_t page_count = (prompt_size + arguments.tokens) / page_size + 1;
    const Shape cache_shape{page_count, page_size, config.kv_heads, config.head_size};
    std::vector<Tensor> caches;
    while (caches.size() < 2 * weights.layers.size()) caches.push_back(Tensor::zeros(DType::F32, cache_shape));
    // The sequence's pages, in order. A server would deal them out to its sequences as they grow.
    Ids pages(page_count);
    std::iota(pages.begin(), pages.end(), 0);

    // Equal chunks leave over fewer tokens than there are chunks, and those go one at a time.
    const std::int64_t chunk = prompt_size / ((prompt_size + max_chunk - 1) / max_chunk);
    const Program prefill = record_step(config, weights, cache_shape, chunk, arguments.sampling);
    const Program decode = record_step(config, weights, cache_shape, 1, arguments.sampling);
    std::vector<char> workspace(std::max(prefill.workspace_size(), decode.workspace_size()));

    std::mt19937 generator(static_cast<std::uint32_t>(arguments.seed));
    std::int32_t length = 0;
    for (std::int32_t added = 0; added < arguments.tokens; ++added) {
        // The 24 bits that a float holds, so that it stays below 1.
        const float random = static_cast<float>(generator() >> 8) / (1 << 24);
        std::int32_t token = 0;
        for (const auto end = static_cast<std::int32_t>(text.size()); length < end;) {
            const auto count = static_cast<std::int32_t>(end - length >= chunk ? chunk : 1);
            const View ids(&text[length], {count});
            Ids positions, cache_slots;
            for (std::int32_t done = 0; done < count; ++done, ++length) {
                positions.push_back(length);
                cache_slots.push_back(pages[length / page_size] * page_size + length % page_size);
            }
            Bindings bindings;
            bindings.inputs = {ids, View(positions, {count, 1}), View(cache_slots, {count}),
                               View(pages, {1, page_count}), View(&length, {1}), View(&count, {1}), View(&random, {1})};
            for (Tensor& cache : caches) bindings.updated.push_back(cache);
            bindings.outputs = {ViewMut(&token, {1})};
            (count == chunk ? prefill : decode).run(bindings, workspace.data(), workspace.size());
        }
        text.push_back(token);
        std::cout << token << (added + 1 < arguments.tokens ? ' ' : '\n') << std::flush;
    }
}

int main(int count, char** words) try {
    generate(Arguments({words + 1, words + count}));
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
