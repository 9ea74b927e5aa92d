#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace hotrow {

// Hands every user of a key the same object, and lets it go with its last user.
template <typename T>
class SharedPool {
 public:
  template <typename Make>
  std::shared_ptr<T> get(const std::string& key, Make make) {
    return get(key, make, [](const T&) { return true; });
  }

  // An object that is no longer `usable` stays with its users, and a new one takes its place.
  template <typename Make, typename Usable>
  std::shared_ptr<T> get(const std::string& key, Make make, Usable usable) {
    const std::lock_guard lock(mutex_);
    for (auto it = objects_.begin(); it != objects_.end();) {
      it = it->second.expired() ? objects_.erase(it) : std::next(it);
    }
    std::shared_ptr<T> object = objects_[key].lock();
    if (!object || !usable(*object)) objects_[key] = object = make();
    return object;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<T>> objects_;
};

}  // namespace hotrow
