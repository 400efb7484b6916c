# frozen_string_literal: true

# Exercises Dalli. Arguments: PORT [USER PASSWORD]

require 'dalli'
require 'logger'

def same(expected, actual)
  raise "expected #{expected.inspect[0, 200]}, got #{actual.inspect[0, 200]}" unless expected == actual
end

Dalli.logger = Logger.new($stderr)
port, username, password = ARGV
cache = Dalli::Client.new("127.0.0.1:#{port}", { socket_timeout: 30, username: username, password: password }.compact)

['text', '', 42, { a: [1, nil] }, "\r\nEND\r\n", Random.bytes(300_000)].product(['value', 'key with spaces']) do |value, key|
  cache.set(key, value)
  same value, cache.get(key)
end
same nil, cache.get('absent')
same %w[made made], [cache.fetch('lazy') { 'made' }, cache.fetch('lazy') { 'again' }]

raw = { raw: true }
cache.replace('word', 'x')
same nil, cache.get('word')
cache.add('word', 'a')
same [false, 'a'], [cache.add('word', 'x'), cache.get('word')]
cache.replace('word', 'b', 0, raw)
cache.append('word', 'c')
cache.prepend('word', 'a')
value, token = cache.get_cas('word')
same 'abc', value
newer = cache.set_cas('word', 'first', token)
same ['first', newer], cache.get_cas('word')
same false, cache.set_cas('word', 'second', token)
same false, cache.delete_cas('word', token)
cache.cas('word', &:upcase)
same 'FIRST', cache.gat('word', 100)
same [true, nil], [cache.touch('word', 100), cache.touch('absent', 100)]
same [true, nil], [cache.delete('word'), cache.get('word')]

same nil, cache.incr('count')
same [10, 15, 12], [cache.incr('count', 5, 100, 10), cache.incr('count', 5, 100, 10), cache.decr('count', 3)]

items = (1..300).to_h { |number| ["many:#{number}", "value #{number}"] }
cache.multi { items.each { |key, item| cache.set(key, item) } }
same items, cache.get_multi('absent', *items.keys)

same '1.6.45', cache.version.values.first
same true, cache.stats.values.first['cmd_set'].to_i >= items.size
cache.flush
same({}, cache.get_multi(*items.keys))
puts 'done'
