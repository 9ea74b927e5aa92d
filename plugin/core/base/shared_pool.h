#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace hotrow {

// A cache of weak pointers: all users of a key share one object, which is destroyed with the last.
template <typename T>
class SharedPool {
 public:
  template <typename Make>
  std::shared_ptr<T> get(const std::string& key, Make make) {
    return get(key, make, [](const T&) { return true; });
  }

  // If the cached object is no longer `usable`, its users keep it and new users get a new one.
  template <typename Make, typename Usable>
  std::shared_ptr<T> get(const std::string& key, Make make, Usable usable) {
    const std::lock_guard lock(mutex_);
    for (auto it = objects_.begin(); it != objects_.end();) {
      it = it->second.expired() ? objects_.erase(it) : std::next(it);
    }
    std::shared_ptr<T> object = objects_[key].lock();
    if (!object || !usable(*object)) {
      object = make();
      objects_[key] = object;
    }
    return object;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<T>> objects_;
};

}  // namespace hotrow
