// Reads config.json and model.safetensors from the folder of a Hugging Face checkpoint.
#include <algorithm>
#include <cctype>
#include <cstring>
#include <fstream>
#include <map>
#include <opwright.hpp>
#include <sstream>

inline void require(bool holds, const std::string& complaint) {
    if (!holds) throw std::runtime_error(complaint);
}

template <class Number> Number parse(const std::string& name, const std::string& text) {
    std::istringstream stream(text);
    Number number{};
    require(stream >> number && stream.eof() && number >= 0, name + ": expected a number, 0 or more, got " + text);
    return number;
}

inline std::string read_file(const std::string& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    require(file.is_open() && file.tellg() >= 0, "cannot read " + path);
    std::string bytes(static_cast<std::size_t>(file.tellg()), '\0');
    require(file.seekg(0).read(bytes.data(), static_cast<std::streamsize>(bytes.size())).good(), "cannot read " + path);
    return bytes;
}

// A JSON file as the text of each value by its path: {"a": {"b": [7]}} has "7" at "a.b.0". Null is the same as
// nothing, and escapes in strings stay as they are.
class Json {
public:
    Json(const std::string& file, const std::string& text) : file_(file), stream_(text) { read_value("", 0); }

    // Whether there is a value at the path, or below it.
    bool has(const std::string& path) const {
        const auto below = values_.lower_bound(path + ".");
        return values_.count(path) || (below != values_.end() && below->first.rfind(path + ".", 0) == 0);
    }
    std::string text(const std::string& path, const char* fallback = nullptr) const {
        require(values_.count(path) || (fallback && !has(path)), file_ + ": expected a value for " + path);
        return values_.count(path) ? values_.at(path) : fallback;
    }
    template <class Number = std::int64_t>
    Number number(const std::string& path, const char* fallback = nullptr) const {
        return parse<Number>(file_ + ": " + path, text(path, fallback));
    }
    // Refuses a setting unless it is left out or has the value with which it does nothing.
    void refuse_unless(const std::string& path, const std::string& neutral) const {
        const bool is_neutral = values_.count(path) && (text(path) == neutral || text(path) == neutral + ".0");
        require(!has(path) || is_neutral, file_ + ": this example cannot follow its " + path);
    }

private:
    void expect(bool holds) const { require(holds, file_ + " has no valid JSON"); }

    bool skip(char mark) { return (stream_ >> std::ws).peek() == mark && stream_.get(); }

    // After its opening quote.
    std::string read_string() {
        std::string text;
        for (int next = stream_.get(); next != '"'; next = stream_.get()) {
            expect(stream_.good());
            text += static_cast<char>(next);
            if (next == '\\') text += static_cast<char>(stream_.get());
        }
        return text;
    }

    void read_value(const std::string& path, int depth) {
        expect(depth < 64);
        const std::string prefix = depth ? path + "." : "";
        if (skip('{')) {
            for (int index = 0; !skip('}'); ++index) {
                expect((index == 0 || skip(',')) && skip('"'));
                const std::string key = read_string();
                expect(skip(':'));
                read_value(prefix + key, depth + 1);
            }
        } else if (skip('[')) {
            for (int index = 0; !skip(']'); ++index) {
                expect(index == 0 || skip(','));
                read_value(prefix + std::to_string(index), depth + 1);
            }
        } else if (skip('"')) {
            values_[path] = read_string();
        } else {
            std::string word;
            const auto is_in_word = [](int c) { return std::isalnum(c) || c == '+' || c == '-' || c == '.'; };
            while (is_in_word(stream_.peek())) word += static_cast<char>(stream_.get());
            expect(!word.empty());
            if (word != "null") values_[path] = word;
        }
    }

    std::string file_;
    std::istringstream stream_;
    std::map<std::string, std::string> values_;
};

// One file of weights, read into memory: the size of a JSON header, the header, and the data.
class Safetensors {
public:
    explicit Safetensors(const std::string& path)
        : path_(path), bytes_(read_file(path)), header_(path, bytes_.substr(size_bytes, header_size())) {}

    bool has(const std::string& module) const { return header_.has(module + ".weight"); }

    opwright::View weight(const std::string& module) const {
        using opwright::DType;
        const std::string name = module + ".weight";
        const std::string type = header_.text(name + ".dtype");
        require(type == "F32" || type == "F16" || type == "BF16", name + ": expected F32, F16 or BF16, got " + type);
        opwright::Shape shape;
        const auto next_extent = [&] { return name + ".shape." + std::to_string(shape.size()); };
        while (header_.has(next_extent())) shape.push_back(header_.number(next_extent()));

        const std::size_t start = size_bytes + header_size() + header_.number(name + ".data_offsets.0");
        require(start <= bytes_.size(), path_ + " is truncated");
        const DType dtype = type == "F32" ? DType::F32 : type == "F16" ? DType::F16 : DType::Bf16;
        const opwright::View view(bytes_.data() + start, dtype, shape);
        require(view.size() <= (bytes_.size() - start) / (dtype == DType::F32 ? 4 : 2), path_ + " is truncated");
        return view;
    }

private:
    static constexpr std::size_t size_bytes = sizeof(std::uint64_t);

    std::size_t header_size() const {
        std::uint64_t size = 0;
        std::memcpy(&size, bytes_.data(), std::min(size_bytes, bytes_.size()));
        const bool fits = bytes_.size() >= size_bytes && size <= bytes_.size() - size_bytes;
        require(fits, path_ + " is truncated or not a safetensors file");
        return size;
    }

    std::string path_;
    std::string bytes_;
    Json header_;
};
