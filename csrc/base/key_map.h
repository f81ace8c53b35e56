// The runtime's caches, each from a flattened structure to what was decided about it.
#pragma once

#include "base/common.h"

namespace eagerlayout {

using Key = c10::SmallVector<int64_t, 128>;

// A step touches each entry once, so a lookup costs its cache misses. This one takes two: the slot and the
// key's words. Pointers to values are good until the next change.
template <class Value>
class KeyMap {
 public:
  const Value* find(IntArrayRef key) const {
    const auto found = slots_.find(Name{hash_of(key), key});
    return found == slots_.end() ? nullptr : &found->second;
  }

  // Keeps an entry that is there already.
  const Value& insert(IntArrayRef key, Value value) {
    auto words = std::make_unique<int64_t[]>(key.size());
    std::ranges::copy(key, words.get());
    Name name{hash_of(key), {words.get(), key.size()}, std::move(words)};
    return slots_.emplace(std::move(name), std::move(value)).first->second;
  }

  // Like insert(), but first empties a cache that has reached its limit.
  const Value& remember(IntArrayRef key, Value value, int64_t limit) {
    if (std::ssize(slots_) >= limit) {
      slots_.clear();
    }
    return insert(key, std::move(value));
  }

  // The values die in the caller's hands, so their destructors may use the map.
  template <class Predicate>
  std::vector<Value> extract_if(Predicate wanted) {
    std::vector<Value> extracted;
    for (auto slot = slots_.begin(); slot != slots_.end();) {
      if (wanted(std::as_const(slot->second))) {
        extracted.push_back(std::move(slot->second));
        slot = slots_.erase(slot);
      } else {
        ++slot;
      }
    }
    return extracted;
  }

 private:
  struct Name {
    bool operator==(const Name& other) const {
      return hash == other.hash && words.equals(other.words);
    }

    size_t hash;
    IntArrayRef words;
    // Null in a name that is only looked up.
    std::unique_ptr<int64_t[]> owned = nullptr;
  };
  struct HashOfName {
    size_t operator()(const Name& name) const {
      return name.hash;
    }
  };

  static size_t hash_of(IntArrayRef key) {
    uint64_t hash = key.size();
    for (int64_t word : key) {
      hash = (std::rotl(hash, 23) ^ static_cast<uint64_t>(word)) * 0x517cc1b727220a95ULL;
    }
    return hash ^ (hash >> 32);
  }

  ska::flat_hash_map<Name, Value, HashOfName> slots_;
};

} // namespace eagerlayout
