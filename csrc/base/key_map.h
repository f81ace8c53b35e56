// The hash map behind the runtime's caches. A key is a structure, such as a graph, flattened to integers.
#pragma once

#include "base/common.h"

namespace eagerlayout {

using Key = c10::SmallVector<int64_t, 128>;

// A model's step looks each entry up only once, so CPU cache misses dominate the cost of a lookup. This map
// takes two: one for the slot and one for the key's words. Pointers to values are valid until the map
// changes.
template <class Value>
class KeyMap {
 public:
  const Value* find(IntArrayRef key) const {
    const auto found = slots_.find(HashedKey{hash_of(key), key});
    return found == slots_.end() ? nullptr : &found->second;
  }

  // Does not overwrite an existing entry.
  const Value& insert(IntArrayRef key, Value value) {
    auto words = std::make_unique<int64_t[]>(key.size());
    std::ranges::copy(key, words.get());
    HashedKey hashed{hash_of(key), {words.get(), key.size()}, std::move(words)};
    return slots_.emplace(std::move(hashed), std::move(value)).first->second;
  }

  // Like insert(), but first empties a cache that has reached its limit.
  const Value& remember(IntArrayRef key, Value value, int64_t limit) {
    if (std::ssize(slots_) >= limit) {
      slots_.clear();
    }
    return insert(key, std::move(value));
  }

  // Removes the matching values and returns them. The caller destroys them, so their destructors may use the
  // map.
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
  struct HashedKey {
    bool operator==(const HashedKey& other) const {
      return hash == other.hash && words.equals(other.words);
    }

    size_t hash;
    IntArrayRef words;
    // Owns `words`. Null in a key that is only used for a lookup.
    std::unique_ptr<int64_t[]> owned = nullptr;
  };
  struct StoredHash {
    size_t operator()(const HashedKey& hashed) const {
      return hashed.hash;
    }
  };

  static size_t hash_of(IntArrayRef key) {
    uint64_t hash = key.size();
    for (int64_t word : key) {
      hash = (std::rotl(hash, 23) ^ static_cast<uint64_t>(word)) * 0x517cc1b727220a95ULL;
    }
    return hash ^ (hash >> 32);
  }

  ska::flat_hash_map<HashedKey, Value, StoredHash> slots_;
};

} // namespace eagerlayout
