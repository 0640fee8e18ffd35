mode: async
